"""`pdserve simulate`: replay a workload against a cluster in virtual time."""

from dataclasses import asdict, replace
from functools import partial
from typing import Annotated

import typer

from pdserve.bench.workload.config import GoalConfig, LoadConfig, SweepConfig, WorkloadConfig
from pdserve.cli.bench.serve import Label, deliver
from pdserve.cli.settings.options import JsonFile, with_settings
from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.config.routing import RoutingConfig
from pdserve.common.system.console import printable
from pdserve.sim.config import Hardware, Layout, PoolConfig


@partial(with_settings, unlisted=("max_retries", "failover_timeout", "worker_timeout"))
def simulate(
    layout: Layout,
    hardware: Hardware,
    pool: PoolConfig,
    host: HostCacheConfig,
    routing: RoutingConfig,
    traffic: WorkloadConfig,
    load: LoadConfig,
    limits: GoalConfig,
    search: SweepConfig,
    model_path: Annotated[
        str | None,
        typer.Option(
            "--model-path", "--model", help="The model to simulate. --profile must be of its shape."
        ),
    ] = None,
    json_file: JsonFile = None,
    label: Label = None,
) -> None:
    """Predict a cluster's goodput without its GPUs: the real scheduling code, on a profile's step times."""
    from pdserve.bench.results.progress import with_progress
    from pdserve.bench.results.saving import ResultFile
    from pdserve.bench.results.sweep import Experiment, slo_of
    from pdserve.bench.workload.source import Workload
    from pdserve.router.placement.slo import SloTargets
    from pdserve.sim.cluster import ClusterSpec
    from pdserve.sim.matching import profile_for
    from pdserve.sim.parallel import shard_profile
    from pdserve.sim.profile import load_profile
    from pdserve.sim.replay import Simulation

    if not layout.workers:
        layout = replace(layout, prefill=1, decode=1)
    profile = profile_for(model_path, load_profile(hardware.profile), hardware.profile)
    profile = shard_profile(profile, hardware)
    targets = SloTargets.of(routing, limits)
    placement = "adaptive" if targets.is_adaptive else "fixed"
    setup, slo = ClusterSpec(profile, hardware, pool, routing, host=host), slo_of(limits)
    experiment = Experiment(Workload(traffic, load), slo, search)
    with ResultFile(json_file) as file:
        result = experiment.perform(
            with_progress(
                lambda schedule, tick: Simulation(setup, layout, slo, tick).run(schedule),
                experiment.has_many_runs,
            ),
            label=label or f"{layout.name}, {placement} placement",
            simulated=True,
            settings={
                **asdict(layout),
                **asdict(hardware),
                **asdict(pool),
                **asdict(host),
                **asdict(routing),
                "placement": placement,
                "model": setup.profile.model,
            },
            save=file.checkpoint,
        )
        if not layout.colocated and not (layout.prefill and layout.decode):
            result.warnings.append("With one pool missing, the other both prefills and decodes.")
        if routing.adaptive_without and not targets.is_adaptive:
            result.warnings.append(f"--adaptive-without has no effect: {targets.describe()}.")
        basis = f"Step times are those of {profile.model} on {profile.device}; {targets.describe()}."
        print(printable(basis))
        deliver(result, file)
