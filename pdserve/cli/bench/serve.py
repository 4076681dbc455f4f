"""`pdserve bench serve`: load a server, and report latency, throughput and goodput."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pdserve.bench.load.config import ServerConfig
from pdserve.bench.workload.config import GoalConfig, LoadConfig, SweepConfig, WorkloadConfig
from pdserve.cli.settings.options import JsonFile, save_json, with_settings

if TYPE_CHECKING:
    from pdserve.bench.results.format import Result

Label = Annotated[str | None, typer.Option(help="The run's name in reports.")]


def deliver(result: "Result", json_file: Path | None) -> None:
    from pdserve.bench.results.table import print_result

    save_json(json_file, result)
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
    json_file: JsonFile = None,
    label: Label = None,
) -> None:
    """Load any OpenAI-compatible server, and measure goodput under latency SLOs."""
    from pdserve.bench.load.client import Server
    from pdserve.bench.load.generator import generate_load, prepare
    from pdserve.bench.results.progress import with_progress
    from pdserve.bench.results.sweep import Experiment, slo_of
    from pdserve.bench.workload.source import Workload

    workload, slo = Workload(traffic, load), slo_of(limits)
    experiment = Experiment(workload, slo, search)
    server = Server(target, workload.tokenizer)
    prepare(server)
    result = experiment.perform(
        with_progress(lambda schedule, tick: generate_load(server, schedule, slo, tick), experiment.is_sweep),
        label=label or (json_file.stem if json_file else server.name),
        simulated=False,
        settings={"server": server.name, "model": server.model, "endpoint": target.endpoint},
    )
    deliver(result, json_file)
