"""What the planner found, as a file and for people."""

import shlex
from typing import NamedTuple

from msgspec import Struct

from pdserve.bench.results.format import Slo
from pdserve.bench.results.table import describe_slo, figure
from pdserve.common.system.console import new_table, plain_console, printable
from pdserve.sim.config import Layout
from pdserve.sim.planner import TOLERANCE, Bracket, CapacityPlanner

PLAN_VERSION = 1


class Goodput(Struct):
    """In requests a second for each GPU."""

    at_least: float  # a simulation met the SLOs at this rate; 0 if none did
    below: float  # one missed them at this rate, or it is the ceiling
    limited_by: str


class Candidate(Struct):
    layout: Layout
    ceiling_per_gpu: float
    pruned: bool  # only its ceiling is known
    short_run: Goodput
    long_run: Goodput | None


class Plan(Struct, kw_only=True):
    version: int = PLAN_VERSION
    simulated: bool = True
    profile: str
    gpus: int
    workload: str
    slo: Slo
    short_requests: int
    long_requests: int
    candidates: list[Candidate]
    best: Layout | None = None
    goodput_per_gpu: float = 0.0
    verdict: str = ""
    command: str | None = None
    warnings: list[str] = []


def _ranking(each: Candidate) -> tuple[float, float, float]:
    return each.long_run.at_least if each.long_run else 0, each.short_run.at_least, each.short_run.below


def conclude(planner: CapacityPlanner, slo: Slo, profile: str, model: str, flags: list[str]) -> Plan:
    def goodput(bracket: Bracket) -> Goodput:
        return Goodput(bracket.low / planner.cell_gpus, bracket.high / planner.cell_gpus, bracket.stage)

    longer = {each.layout: goodput(each) for each in planner.confirmed if each.probes}
    candidates = [
        Candidate(
            planner.scale_up(each.layout),
            each.ceiling / planner.cell_gpus,
            not each.probes and each.high == each.ceiling,
            goodput(each),
            longer.get(each.layout),
        )
        for each in planner.screened
    ]
    candidates.sort(key=_ranking, reverse=True)
    plan = Plan(
        profile=profile,
        gpus=planner.gpus,
        workload=planner.short.name,
        slo=slo,
        short_requests=planner.short.schedule(1).requests,
        long_requests=planner.long.schedule(1).requests,
        candidates=candidates,
    )
    if not planner.complete:
        plan.warnings.append("Time ran out before the search had finished: raise --time-limit or --jobs.")
    if planner.cell_gpus < planner.gpus:
        plan.warnings.append(f"The figures are from a cluster of {planner.cell_gpus} GPUs in the same ratio.")
    if planner.tp_size > 1:
        plan.warnings.append("Tensor parallelism's step times are modelled from one GPU's, not measured.")
    if slo.itl_ms:
        plan.warnings.append(
            "The simulator has no host jitter, which on a real worker adds up to about 10 ms to a request's "
            "longest ITL: plan with --slo-itl-ms that much under your limit."
        )
    if planner.long.config.trace and planner.long.is_excerpt:
        plan.warnings.append("Part of a trace overstates goodput: confirm the rate with `pdserve simulate`.")
    if planner.long.config.swung:
        plan.warnings.append("Swings were shortened to fit a run: confirm the rate with `pdserve simulate`.")
    _choose(plan)
    if layout := plan.best:
        words = [word for role, count in layout.pools.items() if count for word in (f"--{role}", str(count))]
        words += ["--chunked-prefill-size", str(layout.chunked_prefill_size)]
        plan.command = shlex.join(["pdserve", "up", model, *words, *flags])
    return plan


class _Best(NamedTuple):
    rate: float
    layout: Layout | None = None
    qualifier: str = ""


def _best(plan: Plan, colocated: bool) -> _Best:
    kind = [each for each in plan.candidates if bool(each.layout.colocated) == colocated]
    confirmed = [(each.long_run.at_least, each) for each in kind if each.long_run]
    rate, chosen = max(confirmed, key=lambda entry: entry[0], default=(0.0, None))
    if rate and chosen:
        return _Best(rate, chosen.layout)
    seen = [(min(each.short_run.at_least, (each.long_run or each.short_run).below), each) for each in kind]
    rate, chosen = max(seen, key=lambda entry: entry[0], default=(0.0, None))
    qualifier = "(in short runs only) " if plan.long_requests > plan.short_requests else ""
    return _Best(rate, chosen.layout, qualifier) if rate and chosen else _Best(0)


def _choose(plan: Plan) -> None:
    colocated, split = _best(plan, colocated=True), _best(plan, colocated=False)
    splits = split.rate > colocated.rate * (1 + TOLERANCE)  # a tie goes to the simpler cluster
    winner, other, rival = (split, colocated, "co-located layout") if splits else (colocated, split, "split")
    if winner.layout is None:
        stage = max(plan.candidates, key=lambda each: each.ceiling_per_gpu).short_run.limited_by
        plan.verdict = f"No layout was seen to meet these SLOs (limited by: {stage})."
        return
    plan.best, plan.goodput_per_gpu = winner.layout, winner.rate
    plan.verdict = (
        f"{'Split' if splits else 'Do not split'}: {winner.layout.name}, serves {winner.qualifier}"
        f"{figure(winner.rate * plan.gpus)} requests/s ({figure(winner.rate)} a GPU)."
    )
    if other.rate:
        plan.verdict += f" The best {rival} serves {other.qualifier}{figure(other.rate * plan.gpus)}."
    elif any(each.layout.prefill for each in plan.candidates):
        plan.verdict += f" No {rival} was seen to meet the SLOs."


def _cell(goodput: Goodput | None) -> str:
    if goodput is None:
        return ""
    if not goodput.at_least:
        return f"< {figure(max(goodput.below, 0.01))}" if goodput.below else "0"
    wide = goodput.below > goodput.at_least * 1.13
    return figure(goodput.at_least) + (f" to {figure(goodput.below)}" if wide else "")


def print_plan(plan: Plan) -> None:
    console = plain_console()
    table = new_table("layout", "chunk", "ceiling", "short run", "long run", "limited by")
    for kind in (True, False):
        shown = set()
        for each in (each for each in plan.candidates if bool(each.layout.colocated) == kind):
            layout = each.layout
            name = f"{layout.colocated} co-located" if kind else f"{layout.prefill}P + {layout.decode}D"
            if kind or name not in shown:
                shown.add(name)
                table.add_row(
                    name,
                    str(layout.chunked_prefill_size),
                    figure(each.ceiling_per_gpu),
                    "-" if each.pruned else _cell(each.short_run),
                    _cell(each.long_run),
                    (each.long_run or each.short_run).limited_by,
                )
        table.add_section()
    lines = [
        f"{plan.workload} on {plan.gpus} x {plan.profile}, with fixed placement (simulated)",
        f"Requests/s a GPU at which {plan.slo.attainment * 100:g}% meet: {describe_slo(plan.slo)}",
    ]
    console.print(*map(printable, lines), "", sep="\n", soft_wrap=True)
    console.print(table)
    lines = [
        f"A short run has {plan.short_requests:,} requests, and a long one {plan.long_requests:,}.",
        "Each split is shown with its best chunk size. A dash marks a layout that was not simulated.",
        *(f"Warning: {warning}" for warning in plan.warnings),
        "",
        plan.verdict,
        *([plan.command] if plan.command else []),
    ]
    console.print(*map(printable, lines), sep="\n", soft_wrap=True)
