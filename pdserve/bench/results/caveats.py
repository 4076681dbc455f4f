"""Reasons to doubt a result, in words."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

from pdserve.bench.results.format import Run, Slo, Sweep
from pdserve.bench.results.steadiness import seconds_needed
from pdserve.bench.results.table import LATENCIES, describe_load, figure

BACKLOG = 0.8  # throughput under this share of the offered rate means that the queue kept growing
PLATEAU = 1.05  # so does a rate this far over the best throughput, when higher rates add none
RECOVERY = 0.05  # attainment that rises by this much with the load is worth a warning
ROUNDS = 3  # a closed loop needs this many requests for each stream, or it is mostly starting and ending


def commonest_error(run: Run) -> str | None:
    errors = Counter(record.error for record in run.requests if record.status == "failed")
    return errors.most_common(1)[0][0] if errors else None


def growth_caveat(run: Run) -> str | None:
    if not (growth := run.growth):
        return None
    return (
        f"At {describe_load(run)} the queue was still growing: mean {LATENCIES[growth.latency]} rose from "
        f"{figure(growth.from_ms)} to {figure(growth.to_ms)} ms. That is not a pass. To see whether it "
        f"levels off, run for at least {growth.needed_s:,.0f} s (--duration {growth.needed_s:.0f})."
    )


def run_caveats(run: Run, slo: Slo) -> Iterator[str]:
    """About the run that a result leads with."""
    if caveat := growth_caveat(run):
        yield caveat
    elif run.rate and slo.limits and (seconds := seconds_needed(run.requests)):
        yield (
            f"At {describe_load(run)} the run was too short to show a growing queue: run for at least "
            f"{seconds:,} s (--duration {seconds})."
        )
    low, high = run.intervals.get("attainment", (0, 0))
    if slo.limits and low < slo.attainment < high:
        yield (
            f"At {describe_load(run)} the repeats cannot tell whether attainment is over "
            f"{slo.attainment:.0%}: raise --repeats, or make the runs longer."
        )


def sweep_caveats(sweep: Sweep, chosen: Run, slo: Slo) -> Iterator[str]:
    rate, served = sweep.max_rate or 0, chosen.summary.throughput_rps
    best = max(each.summary.throughput_rps for each in sweep.runs)
    if served < BACKLOG * rate or (sweep.bracketed and rate > PLATEAU * best):
        yield (
            f"At {rate:.3g} requests/s only {served:.3g} a second were served: the runs are too short to "
            "show that this rate can last. Raise --num-requests or --duration."
        )
    yield from curve_caveats(sweep.runs, slo, chosen)
    for each in sweep.runs:
        if each.concurrency and (each.repeats or [each.summary])[0].requests < ROUNDS * each.concurrency:
            yield f"Too few requests were sent to keep {describe_load(each)}: raise --num-requests."
        if each is not chosen and each.generator and each.generator.bottleneck:
            yield f"The load generator was a bottleneck at {describe_load(each)}."
        if each is not chosen and (error := commonest_error(each)):
            yield f"Requests failed at {describe_load(each)}, so it shows no limit: {error}"


def curve_caveats(runs: list[Run], slo: Slo, chosen: Run | None = None) -> Iterator[str]:
    """About runs of one setup, by rising load. `chosen` has had its own."""

    def meets(run: Run) -> bool:
        return run.summary.attainment >= slo.attainment - 1e-9

    growing = next((run for run in runs if run.growth and meets(run)), None)
    if growing and growing is not chosen and (caveat := growth_caveat(growing)):
        yield caveat
    for lower, higher in combinations(runs, 2) if slo.limits else ():
        gain = higher.summary.attainment - lower.summary.attainment
        if gain >= RECOVERY or (meets(higher) and not meets(lower)):
            yield (
                f"Attainment is not monotonic: {lower.summary.attainment:.1%} at {describe_load(lower)}, but "
                f"{higher.summary.attainment:.1%} at {describe_load(higher)}. The runs are noisy, or the "
                "server was still warming up: add --repeats or --warmup-requests, or run for longer."
            )
            return
