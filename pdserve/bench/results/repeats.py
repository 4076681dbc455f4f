"""Several runs at one load, joined into one with confidence intervals."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from msgspec.structs import replace

from pdserve.bench.results.format import Record, Run, Slo, Summary
from pdserve.bench.results.summary import summarise

FIGURES = ("attainment", "goodput_rps", "throughput_rps", "output_tokens_per_s")
LATENCIES = ("ttft_ms", "tpot_ms", "max_gap_ms")
# Student's t for 95%, by degrees of freedom. Between two entries the larger value is used.
STUDENT_T = {
    1: 12.706,
    2: 4.303,
    3: 3.182,
    4: 2.776,
    5: 2.571,
    6: 2.447,
    7: 2.365,
    9: 2.262,
    14: 2.145,
    29: 2.045,
}


def join_repeats(runs: Sequence[Run], slo: Slo) -> Run:
    """Their records are laid end to end in time. The queue was growing if it did in half of them."""
    if len(runs) == 1:
        return runs[0]
    records: list[Record] = []
    offset = 0.0
    for number, run in enumerate(runs):
        shift = offset - min(record.due_s for record in run.requests)
        records += [replace(record, repeat=number, due_s=record.due_s + shift) for record in run.requests]
        offset += run.summary.duration_s
    growths = [run.growth for run in runs if run.growth]
    summaries = [run.summary for run in runs]
    worst = next((run for run in runs if run.generator and run.generator.bottleneck), None)
    worst = worst or max(runs, key=lambda run: len(run.warnings))
    return replace(
        worst,
        summary=summarise(records, slo),
        growth=growths[0] if 2 * len(growths) >= len(runs) else None,
        repeats=summaries,
        intervals=_intervals(summaries),
        requests=records,
    )


def _intervals(summaries: Sequence[Summary]) -> dict[str, tuple[float, float]]:
    samples = {name: [getattr(each, name) for each in summaries] for name in FIGURES}
    samples |= {f"{name}.p90": [getattr(each, name).p90 for each in summaries] for name in LATENCIES}
    factor = STUDENT_T[max(degrees for degrees in STUDENT_T if degrees < len(summaries))]
    intervals = {}
    for name, values in samples.items():
        if None not in values:
            mean, reach = fmean(values), factor * stdev(values) / math.sqrt(len(values))
            intervals[name] = (
                max(0.0, mean - reach),
                min(1.0 if name == "attainment" else math.inf, mean + reach),
            )
    return intervals
