"""Prints the tables of docs/when-to-split.md. A simulated row takes some minutes of one core.

python scripts/splitting-table.py [arithmetic] [MODEL/PROMPT...]     # only those parts, such as 70B/8192
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.models.shapes import SHAPES
from pdserve.sim.catalog import Catalog
from pdserve.sim.config import Hardware, PoolConfig, Serving
from pdserve.sim.planning.candidates import Candidates, Kind, worker_layouts
from pdserve.sim.planning.frontier import find_frontier, gpu_tokens_at
from pdserve.sim.planning.search import finalists
from pdserve.sim.planning.trials import LIFETIMES, Bracket, Prober, Trials
from pdserve.sim.planning.verdict import candidate, describe_workers
from pdserve.sim.sources import find_sources


class Case(NamedTuple):
    model: str
    gpus: int
    itl_ms: int
    ttft_ms: tuple[int, int]  # for short and for long prompts


LLAMA_70B = SHAPES["8b"] | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64}
CASES = {
    "8B": Case("8b", 8, 25, (1000, 3000)),
    "70B": Case("70b", 32, 50, (1000, 3000)),
    "hybrid": Case("9b-hybrid", 8, 25, (1000, 3000)),
    "DeepSeek-V3": Case("671b", 96, 100, (2000, 5000)),
}
PROMPTS, OUTPUTS, LONG_OUTPUT = (1024, 8192), (128, 256), 2048
TOLERANCE, FEWEST_REQUESTS = 0.12, 300
SPEEDS = (20, 40, 80)  # tokens/s a user


def candidates_of(
    case: Case, length: int, output: int, folder: str, backend: str
) -> tuple[Candidates, Workload]:
    serving = Serving(case.model if case.model in SHAPES else folder)
    sources = find_sources(serving, Hardware(moe_a2a_backend=backend), SpeculationConfig(), ())
    catalog = Catalog(sources, PoolConfig(max_running_requests=512))
    traffic = WorkloadConfig(PROMPTS[length], output, 0.5, num_requests=FEWEST_REQUESTS)
    workload, slo = Workload(traffic, LoadConfig()), Slo(case.ttft_ms[length], None, case.itl_ms)
    layouts = list(worker_layouts(catalog, case.gpus))
    return Candidates(catalog, HostCacheConfig(), layouts, workload.schedule(1), slo, case.gpus), workload


def search(candidates: Candidates, workload: Workload, gpus: int, is_split: bool) -> Bracket:
    """Both sides get the same search: the likeliest deployment of each placement, and of plain attention."""
    kinds = [Kind(is_split, placement) for placement in ("adaptive", "fixed")]
    side = [Bracket.of(each, workload) for kind in kinds for each in finalists(candidates, kind, gpus, 1)]
    prober = Prober(candidates, 1, partial(print, file=sys.stderr))
    for each in side:  # all runs are equally steady, although a split's cell is often the larger
        cell, family = prober.cell(each), each.deployment.family
        rows = candidates.of_pool(family, "decode" if is_split else "colocated").rows * family.ranks.pp_size
        requests = max(FEWEST_REQUESTS, LIFETIMES * rows * (cell.decode or cell.colocated))
        each.workload = Workload(replace(workload.config, num_requests=requests), workload.load)

    def wanted() -> Trials:
        side.sort(key=lambda each: -min(each.deployment.bound.guess, each.high))
        bar = max(each.low for each in side) * (1 + TOLERANCE)
        if rival := next(
            (each for each in side if each.is_open(TOLERANCE) and each.high > bar * 1.001), None
        ):
            yield rival, max(bar, rival.next_rate()) if rival.low or not bar else bar

    prober.search(wanted, time.monotonic() + 86_400)
    return max(side, key=lambda each: each.low)


def simulated(name: str, length: int, folder: str) -> None:
    case = CASES[name]
    found = candidates_of(case, length, OUTPUTS[length], folder, "nccl")
    one, other = sides = [search(*found, case.gpus, is_split) for is_split in (False, True)]
    cells = [f"{name}, {case.gpus} GPUs", f"{PROMPTS[length]:,} / {OUTPUTS[length]}"]
    cells += [f"{case.ttft_ms[length] / 1000:g} s, {case.itl_ms} ms"]
    for each in sides:
        workers = describe_workers(candidate(each.deployment, each, None, case.gpus))
        placement = each.deployment.family.placement
        cells += [f"{each.low:.3g} to {each.high:.3g} ({workers}, {placement})" if each.low else "none"]
        print(f"its run lasted {each.lifetimes:.1f} times as long as a request", file=sys.stderr)
    cells += [f"**{other.low / one.high:.2f} to {other.high / one.low:.2f}**" if one.low else ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def arithmetic(folder: str) -> None:
    print(f"| model | in / out | {' | '.join(f'{speed} tokens/s a user' for speed in SPEEDS)} |")
    print("| --- | --- |" + " ---: |" * len(SPEEDS))
    rows = [(name, case, "nccl") for name, case in CASES.items()]
    for name, case, backend in [*rows, ("the same with `nixl`", CASES["DeepSeek-V3"], "nixl")]:
        for length, output in ((0, LONG_OUTPUT), *enumerate(OUTPUTS)):
            found = find_frontier(candidates_of(case, length, output, folder, backend)[0], case.gpus)
            pairs = [
                [gpu_tokens_at(side, speed) for side in (found.colocated, found.split)] for speed in SPEEDS
            ]
            cells = [f"{one:,.0f}; **{other / one:.2f}**" if one else "-" for one, other in pairs]
            print(f"| {name} | {PROMPTS[length]:,} / {output:,} | {' | '.join(cells)} |", flush=True)
            name = ""


if __name__ == "__main__":
    rows = {f"{name}/{prompt}": (name, length) for name in CASES for length, prompt in enumerate(PROMPTS)}
    parts = sys.argv[1:] or [*rows, "arithmetic"]
    if not set(parts) <= {*rows, "arithmetic"}:
        sys.exit(f"give some of: arithmetic {' '.join(rows)}")
    with tempfile.TemporaryDirectory() as made:
        Path(made, "config.json").write_text(json.dumps(LLAMA_70B))
        if names := [name for name in parts if name in rows]:
            print("| model | in / out | TTFT, ITL limits | co-located | split | ratio |")
            print("| --- | ---: | --- | --- | --- | ---: |")
        for each in names:
            simulated(*rows[each], made)
        if "arithmetic" in parts:
            print()
            arithmetic(made)
