"""A result, printed for people."""

from collections import Counter
from statistics import fmean

from pdserve.bench.results.format import Result, Run, Slo, Sweep
from pdserve.common.system.console import new_table, plain_console, printable

LATENCIES = {
    "ttft_ms": "TTFT",
    "second_token_ms": "first ITL",
    "tpot_ms": "TPOT",
    "max_gap_ms": "longest ITL",
    "e2e_ms": "end to end",
}
RUN_COLUMNS = ("load", "attainment", "goodput", "out tok/s", "p90 TTFT", "p90 TPOT", "p90 ITL", "failed")


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def describe_load(run: Run) -> str:
    if run.concurrency:
        return f"{run.concurrency} at a time"
    return f"{figure(run.rate)}/s" if run.rate else "all at once"


def describe_slo(slo: Slo) -> str:
    limits = [f"{LATENCIES[name]} {limit:g} ms" for name, limit in slo.limits.items()]
    return ", ".join(limits) or "no SLO"


def describe_sweep(sweep: Sweep, slo: Slo) -> str:
    share = f"{slo.attainment * 100:g}% of requests"
    if sweep.max_rate is None:
        return f"No rate met the SLOs for {share}, down to {figure(sweep.runs[0].rate)} requests/s."
    verdict = f"Highest rate at which {share} met the SLOs: {figure(sweep.max_rate)} requests/s"
    return verdict + ("." if sweep.bracketed else "; no rate failed, so the limit is higher.")


def run_row(run: Run) -> list[str]:
    summary = run.summary
    latencies = summary.ttft_ms.p90, summary.tpot_ms.p90, summary.max_gap_ms.p90
    figures = summary.goodput_rps, summary.output_tokens_per_s, *latencies
    return [describe_load(run), f"{summary.attainment:.1%}", *map(figure, figures), str(summary.failed)]


def print_result(result: Result) -> None:
    console = plain_console()

    def say(line: str) -> None:
        console.print(printable(line), soft_wrap=True)

    summary = result.summary
    source = "simulated" if result.simulated else "measured"
    say(f"{result.label} ({source}): {result.workload}, {describe_load(result)}")
    table = new_table("ms", "mean", "p50", "p90", "p99", "max", "SLO")
    for name, title in LATENCIES.items():
        each = getattr(summary, name)
        figures = (each.mean, each.p50, each.p90, each.p99, each.max, result.slo.limits.get(name))
        table.add_row(title, *map(figure, figures))
    console.print("", table, "")
    say(
        f"Requests    {summary.completed:,} completed, {summary.failed:,} failed "
        f"({summary.refused:,} refused) in {figure(summary.duration_s)} s"
    )
    cached = f" ({summary.cached_share:.0%} cached)" if summary.cached_share else ""
    say(
        f"Throughput  {figure(summary.throughput_rps)} requests/s, {figure(summary.input_tokens_per_s)} "
        f"input tok/s{cached}, {figure(summary.output_tokens_per_s)} output tok/s"
    )
    misses = ", ".join(f"{LATENCIES.get(name, name)} {count:,}" for name, count in summary.misses.items())
    say(
        f"Goodput     {figure(summary.goodput_rps)} requests/s, attainment {summary.attainment:.1%}"
        + (f" (missed: {misses})" if misses else "")
    )
    if summary.stages_ms:
        say("Mean stages " + ", ".join(f"{name} {figure(ms)} ms" for name, ms in summary.stages_ms.items()))
    for role in dict.fromkeys(worker.role for worker in result.workers or []):
        pool = [worker for worker in result.workers or [] if worker.role == role]
        say(
            f"{role.capitalize():<11} {fmean(worker.busy_share for worker in pool):.0%} busy, "
            f"links {fmean(worker.link_busy_share for worker in pool):.0%} busy, "
            f"at most {max(worker.peak_pool_share for worker in pool):.0%} of a KV pool in use"
        )
    if result.decisions:
        counts = (f"{name} {count:,}" for name, count in sorted(result.decisions.items()))
        say(f"Decisions   {', '.join(counts)}")
    for error, count in Counter(record.error for record in result.requests if record.error).most_common(3):
        say(f"Error       {count:,} x {error}")
    if result.sweep:
        table = new_table(*RUN_COLUMNS)
        for run in result.sweep.runs:
            table.add_row(*run_row(run))
        console.print("", table, "")
        if result.slo.limits:
            say(describe_sweep(result.sweep, result.slo))
    for warning in result.warnings:
        say(f"Warning: {warning}")
