"""`pdserve bench serve`: load a server, and report latency, throughput and goodput."""

from typing import TYPE_CHECKING, Annotated

import typer

from pdserve.bench.load.config import ServerConfig
from pdserve.bench.workload.config import GoalConfig, LoadConfig, SweepConfig, WorkloadConfig
from pdserve.cli.settings.options import JsonFile, with_settings

if TYPE_CHECKING:
    from pdserve.bench.results.format import Result
    from pdserve.bench.results.saving import ResultFile

Label = Annotated[str | None, typer.Option(help="The run's name in reports.")]


def deliver(result: "Result", file: "ResultFile") -> None:
    from pdserve.bench.results.table import print_result

    try:
        file.save(result)
    finally:
        print_result(result)
    if not any(run.summary.completed for run in result.runs):
        raise typer.Exit(1)


@with_settings
def bench_serve(
    target: ServerConfig,
    traffic: WorkloadConfig,
    load: LoadConfig,
    limits: GoalConfig,
    search: SweepConfig,
    header: Annotated[
        list[str] | None,
        typer.Option(
            "--header", "-H", help="NAME=VALUE or 'NAME: VALUE', sent with every request. Repeatable."
        ),
    ] = None,
    json_file: JsonFile = None,
    label: Label = None,
) -> None:
    """Load any OpenAI-compatible server, and measure goodput under latency SLOs."""
    from pdserve.bench.load.client import Server
    from pdserve.bench.load.generator import generate_load, prepare
    from pdserve.bench.results.progress import with_progress
    from pdserve.bench.results.saving import ResultFile
    from pdserve.bench.results.sweep import Experiment, slo_of
    from pdserve.bench.workload.source import Workload

    workload, slo = Workload(traffic, load), slo_of(limits)
    experiment = Experiment(workload, slo, search)
    server = Server(target, workload.tokenizer, header or ())
    prepare(server)
    run = with_progress(
        lambda schedule, tick: generate_load(server, schedule, slo, tick), experiment.has_many_runs
    )
    with ResultFile(json_file) as file:
        result = experiment.perform(
            run,
            label=label or (json_file.stem if json_file else server.name),
            simulated=False,
            settings={
                "server": server.name,
                "model": server.model,
                "endpoint": target.endpoint,
                "layout": server.layout,
            },
            save=file.checkpoint,
        )
        deliver(result, file)
