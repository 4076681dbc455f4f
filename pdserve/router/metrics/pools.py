"""How hard each worker is working, from its recent reports, and how many workers each pool needs.

Every router process hears every worker, and a report covers the work of all routers. So these figures
cover the entire cluster, and are never added across processes.
"""

import math
from collections import deque
from collections.abc import Collection
from statistics import fmean

from msgspec import Struct

from pdserve.common.messages import Status
from pdserve.common.peers import Role, WorkerInfo
from pdserve.router.metrics.histogram import add_counts
from pdserve.router.metrics.tally import HISTORY_SLICES, slice_at
from pdserve.router.workers.load import itl_share, worker_load
from pdserve.router.workers.state import Worker

WINDOW_SECONDS = 30
TARGET_LOAD = 0.7  # queues grow steeply above this
ROLES: tuple[Role, ...] = ("prefill", "decode", "colocated")
FLOWS = ("prompt_tokens_computed", "tokens_generated", "kv_bytes_sent", "kv_bytes_received")


class PoolSize(Struct):
    role: Role
    ready: int
    load: float  # in workers: 1.5 is one full worker and one half full
    needed: int


class _Reports:
    def __init__(self, info: WorkerInfo) -> None:
        self.info = info
        self.samples: deque[tuple[float, Status]] = deque()

    def rate(self, counter: str) -> float:
        (start, first), (end, last) = self.samples[0], self.samples[-1]
        grown = getattr(last.counters, counter) - getattr(first.counters, counter)
        return grown / (end - start) if end > start else 0.0

    def load(self, tpot_limit_ms: float | None, itl_limit_ms: float | None) -> float:
        statuses = [status for _, status in self.samples]
        computing = fmean(status.prompt_backlog > 0 for status in statuses)
        if self.info.role == "prefill":
            return computing
        running, speed = fmean(status.running for status in statuses), self.rate("tokens_generated")
        if tpot_limit_ms and running > 1 and 1000 * running > tpot_limit_ms * speed:
            return 1.0  # too slow for the SLO, and a smaller batch would be faster
        pages = fmean((status.pages.used + status.pages.quarantined) for status in statuses)
        context, cost = fmean(status.decode_context for status in statuses), statuses[-1].cost
        itl_used = min(1, itl_share(cost, itl_limit_ms / 1000, context)) if cost and itl_limit_ms else 0.0
        return max(computing, worker_load(self.info, pages * self.info.page_size, running, itl_used))


class PoolMeter:
    def __init__(self, tpot_limit_ms: float | None, itl_limit_ms: float | None = None) -> None:
        self.flows: dict[int, dict[str, int]] = {}  # how much the workers' counters grew, by slice
        self._limits_ms = tpot_limit_ms, itl_limit_ms
        self._reports: dict[str, _Reports] = {}

    def sample(self, workers: Collection[Worker], now: float) -> None:
        working = [(w, w.status) for w in workers if w.status and w.state in ("ready", "draining")]
        self._reports = {w.id: self._reports.get(w.id) or _Reports(w.info) for w, _ in working}
        for worker, status in working:
            self._reports[worker.id].info = worker.info  # its role may have changed
            samples = self._reports[worker.id].samples
            if samples and samples[-1][1] is status:
                continue
            if samples:
                self._count_flows(samples[-1][1], status, slice_at(now))
            samples.append((now, status))
            while samples[0][0] < now - WINDOW_SECONDS:
                samples.popleft()

    def load(self, worker_id: str) -> float:
        """From 0 to 1, over the window."""
        reports = self._reports.get(worker_id)
        return reports.load(*self._limits_ms) if reports else 0.0

    def rate(self, worker_id: str, counter: str) -> float:
        reports = self._reports.get(worker_id)
        return reports.rate(counter) if reports else 0.0

    def pools(self, workers: Collection[Worker]) -> list[PoolSize]:
        """A split cluster always has both of its pools, even if one has lost every worker."""
        roles = {worker.info.role for worker in workers}
        if roles != {"colocated"}:
            roles |= {"prefill", "decode"}
        pools = []
        for role in (role for role in ROLES if role in roles):
            members = [worker for worker in workers if worker.info.role == role]
            load = sum(self.load(worker.id) for worker in members)
            needed = max(1, math.ceil(round(load / TARGET_LOAD, 6)))
            pools.append(PoolSize(role, sum(worker.state == "ready" for worker in members), load, needed))
        return pools

    def _count_flows(self, before: Status, after: Status, number: int) -> None:
        if number not in self.flows:
            self.flows = {n: old for n, old in self.flows.items() if n >= number - HISTORY_SLICES}
            self.flows[number] = {}
        grown = {name: getattr(after.counters, name) - getattr(before.counters, name) for name in FLOWS}
        add_counts(self.flows[number], grown)
