"""`pdserve plan`: whether and how to split a number of GPUs, for a workload and its SLOs."""

import os
import time
from typing import Annotated, Literal

import typer

from pdserve.bench.workload.config import GoalConfig, LoadConfig, WorkloadConfig
from pdserve.cli.settings.options import JsonFile, as_command_line, save_json, with_settings
from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.config.routing import RoutingConfig
from pdserve.common.errors import UsageError
from pdserve.models.shapes import SHAPES
from pdserve.sim.config import Hardware, PoolConfig


@with_settings
def plan(
    hardware: Hardware,
    pool: PoolConfig,
    host: HostCacheConfig,
    traffic: WorkloadConfig,
    limits: GoalConfig,
    gpus: Annotated[int, typer.Option(min=1, help="GPUs to divide, --tp-size to a worker.")] = 8,
    model_path: Annotated[
        str | None,
        typer.Option(
            "--model-path", "--model", help="The model to plan for. --profile must be of its shape."
        ),
    ] = None,
    arrivals: Annotated[
        Literal["auto", "poisson", "bursty", "uniform"],
        typer.Option(help="auto is a trace's own times, or else poisson."),
    ] = "auto",
    burst_cv: Annotated[
        float, typer.Option(min=1, max=30, help="How uneven bursty arrivals are.")
    ] = LoadConfig.burst_cv,
    time_limit: Annotated[float, typer.Option(min=1, help="Answer within about this many seconds.")] = 270,
    jobs: Annotated[int | None, typer.Option(min=1, help="Simulations at once. Default: one a core.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print each simulation's outcome.")] = False,
    json_file: JsonFile = None,
) -> None:
    """Search fixed splits and co-located chunk sizes in simulation, and print the command to run."""
    began = time.monotonic()
    from pdserve.bench.results.progress import progress_bar
    from pdserve.bench.results.sweep import slo_of
    from pdserve.bench.workload.source import Workload
    from pdserve.sim.cluster import ClusterSpec
    from pdserve.sim.matching import profile_for
    from pdserve.sim.parallel import shard_profile
    from pdserve.sim.planner import CapacityPlanner
    from pdserve.sim.profile import load_profile
    from pdserve.sim.verdict import conclude, print_plan

    slo = slo_of(limits)
    if not slo.limits:
        raise UsageError("a plan needs an SLO: add --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
    profile = profile_for(model_path, load_profile(hardware.profile), hardware.profile)
    profile = shard_profile(profile, hardware)
    workload = Workload(traffic, LoadConfig(arrivals=arrivals, burst_cv=burst_cv))
    fixed = RoutingConfig(placement="fixed")
    cores = len(os.sched_getaffinity(0))
    planner = CapacityPlanner(
        ClusterSpec(profile, hardware, pool, fixed, host=host),
        workload,
        slo,
        gpus,
        time_limit,
        jobs or min(cores, 16),
    )
    with progress_bar(threaded=False) as bar:
        task = bar.add_task("seconds", total=round(time_limit))

        def report(line: str) -> None:
            bar.update(task, completed=round(time.monotonic() - began), refresh=True)
            if verbose:
                bar.console.print(line, soft_wrap=True)

        planner.run(began, report)
    flags = [*profile.worker_flags, *as_command_line(pool, host)[0]]
    if not profile.device.endswith(" CPU"):  # with no usable GPU, fail instead of serving on the CPU
        flags += ["--device", "cuda"]
    # A built-in shape would serve random weights.
    model = model_path or ("MODEL" if profile.model in SHAPES else profile.model)
    result = conclude(planner, slo, hardware.profile, model, flags)
    save_json(json_file, result)
    print_plan(result)
