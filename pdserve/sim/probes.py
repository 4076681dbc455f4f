"""Trying one layout at one rate, and saying what limited it."""

from msgspec import Struct

from pdserve.bench.results.format import Run, Slo
from pdserve.bench.results.sweep import passes
from pdserve.bench.workload.shape import Schedule
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Layout
from pdserve.sim.replay import Simulation

FULL_POOL, BUSY_LINK = 0.97, 0.6


class Outcome(Struct):
    passed: bool
    stage: str = ""  # what made it fail


def probe(setup: ClusterSpec, layout: Layout, schedule: Schedule, slo: Slo) -> Outcome:
    run = Simulation(setup, layout, slo).run(schedule, give_up=True)
    if run.summary.requests == schedule.requests and passes(run, slo):
        return Outcome(True)
    return Outcome(False, limiting_stage(run, slo))


def limiting_stage(run: Run, slo: Slo) -> str:
    """Judged from the commonest kind of SLO miss, and from how busy the pools and links were."""
    misses, workers = run.summary.misses, run.workers or []
    reason = max(misses, key=lambda name: misses[name])
    full = {worker.role for worker in workers if worker.peak_pool_share > FULL_POOL}
    if reason == "failed":
        return "requests too long"
    if any(worker.role == "colocated" for worker in workers):
        if reason == "max_gap_ms":
            return "chunks stall decodes"
        return "decode" if reason == "tpot_ms" else "KV memory" if full else "prefill"
    if max(worker.link_busy_share for worker in workers) > BUSY_LINK:
        return "link"
    if "decode" in full:
        return "decode: KV memory"
    if reason in ("ttft_ms", "refused"):
        return "prefill"
    late = [record for record in run.requests if reason in slo.misses(record)]
    at_handoff = sum(1 for record in late if record.second_token_ms == record.max_gap_ms)
    return "hand-off gap" if reason == "max_gap_ms" and 2 * at_handoff > len(late) else "decode"
