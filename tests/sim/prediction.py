"""The runs by which the simulator is judged, on a real worker and in simulation.

    python -m tests.sim.prediction measure URL runs.json    # against one idle worker
    python -m tests.sim.prediction compare PROFILE runs.json

A prefill worker's load is replies of one token. A decode worker's is prompts that it already has in its
cache but for their last token, each on pages of its own: as after a hand-off, it computes only decodes.
"""

import json
import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pdserve.bench.load.client import Server
from pdserve.bench.load.config import ServerConfig
from pdserve.bench.load.generator import generate_load, prepare
from pdserve.bench.results.format import Slo
from pdserve.bench.results.table import describe_load, figure
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.shape import ConversationShape, Piece, Schedule, TurnShape
from pdserve.bench.workload.source import Workload
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Layout
from pdserve.sim.profile import load_profile
from pdserve.sim.replay import Simulation

WARM_PROMPTS, WARM_LENGTH = 192, 1024
FIGURES = ("throughput_rps", "ttft_ms", "tpot_ms", "e2e_ms")


class Scenario(NamedTuple):
    layout: Layout
    schedules: list[Schedule]
    warm_up: Schedule | None = None


def _schedules(input_len, output_len, loads, first_key):
    for number, (requests, load) in enumerate(loads):
        config = WorkloadConfig(input_len, output_len, length_spread=0.5, num_requests=requests, seed=number)
        schedule = Workload(config, load).schedule()
        conversations = []
        for index, each in enumerate(schedule.conversations):
            (turn,) = each.turns
            pieces = (Piece(first_key + 1000 * number + index, turn.new_tokens),)
            if input_len == 1:
                pieces = (Piece(index % WARM_PROMPTS, WARM_LENGTH), *pieces)
            conversations.append(ConversationShape((replace(turn, pieces=pieces),), each.at))
        yield replace(schedule, conversations=tuple(conversations))


def scenarios():
    """Two rates, and then enough requests at a time to saturate the worker."""

    def loads(light, heavy, concurrency, requests):
        rated = [(rate * 6, LoadConfig(rate=rate)) for rate in (light, heavy)]
        return [*rated, (requests, LoadConfig(concurrency=concurrency))]

    warm = tuple(
        ConversationShape((TurnShape((Piece(key, WARM_LENGTH),), 1),)) for key in range(WARM_PROMPTS)
    )
    return {
        "co-located": Scenario(Layout(colocated=1), [*_schedules(1024, 128, loads(8, 18, 96, 240), 0)]),
        "prefill": Scenario(Layout(prefill=1), [*_schedules(4096, 1, loads(3, 7, 8, 48), 0)]),
        "decode": Scenario(
            Layout(decode=1),
            [*_schedules(1, 192, loads(8, 28, 144, 400), WARM_PROMPTS)],
            Schedule(warm, concurrency=16),
        ),
    }


def figures(run):
    summary = run.summary
    medians = {name: getattr(summary, name).p50 for name in FIGURES[1:]}
    return {"load": describe_load(run), "throughput_rps": round(summary.throughput_rps, 3), **medians}


def measure(url):
    server = Server(ServerConfig(url), None)
    prepare(server)
    for name, scenario in scenarios().items():
        salt = secrets.token_hex(3)
        if scenario.warm_up:
            generate_load(server, scenario.warm_up, Slo(), lambda: None, salt)
        for schedule in scenario.schedules:
            yield name, generate_load(server, schedule, Slo(), lambda: None, salt)


def predict(profile):
    for name, scenario in scenarios().items():
        simulation = Simulation(ClusterSpec(load_profile(profile)), scenario.layout, Slo())
        if scenario.warm_up:
            simulation.run(scenario.warm_up)
        for schedule in scenario.schedules:
            yield name, simulation.run(schedule)


def compare(profile, measured):
    """Yields each run's measured figures, and the simulated ones."""
    for real, (name, run) in zip(measured["runs"], predict(profile), strict=True):
        simulated = figures(run)
        assert (real["worker"], real["load"]) == (name, simulated["load"])
        yield real, simulated


def main(command, source, path):
    if command == "measure":
        runs = [{"worker": name, **figures(run)} for name, run in measure(source)]
        Path(path).write_text(json.dumps({"version": 1, "runs": runs}, indent=1) + "\n")
        return
    for real, simulated in compare(source, json.loads(Path(path).read_text())):
        cells = [
            f"{figure(real[name])} / {figure(simulated[name])} ({simulated[name] / real[name] - 1:+.1%})"
            if real[name]
            else ""
            for name in FIGURES
        ]
        print("|", " | ".join([real["worker"], real["load"], *cells]), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
