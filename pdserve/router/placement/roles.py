"""Moves workers between the pools as the traffic's mix changes.

Decode comes first: a decode worker can also prefill, while a request with nowhere to decode can only
wait. So that pool grows within seconds, and gives a worker up only after a long spell of needing fewer
while prompts kept the prefill pool busy. The gap between the two thresholds keeps roles from flapping.
"""

from collections import deque
from statistics import fmean
from typing import NamedTuple

from pdserve.common.peers import Role
from pdserve.common.reasons import RoleReason
from pdserve.router.placement.cost_model import CostModel
from pdserve.router.workers.state import Worker

GROW_ABOVE, GROW_SECONDS = 0.7, 1.0  # the decode pool's mean load
SHRINK_BELOW, SHRINK_SECONDS = 0.4, 20.0  # the same, were it one worker smaller
BUSY = 0.7  # the prefill pool's share of time with prompts to compute
SHRINK_PAUSE = 5.0  # between one change and a shrinking


class Change(NamedTuple):
    worker: Worker
    role: Role
    reason: RoleReason


class _Sample(NamedTuple):
    at: float
    decoding: float  # in full workers
    computing: int  # workers with prompts to compute


class RolePlanner:
    """It works from the workers' reports, which cover the traffic of every router."""

    def __init__(self, name: str, costs: CostModel) -> None:
        self.name = name
        self._costs = costs
        self._samples: deque[_Sample] = deque()
        self._watching_since: float | None = None
        self._changed_at = 0.0

    def decide(self, ready: list[Worker], now: float) -> Change | None:
        workers = [worker for worker in ready if worker.info.role != "colocated"]
        votes = sum(worker.status is not None and worker.status.lease_holder == self.name for worker in ready)
        if 2 * votes <= len(ready) or len(workers) < 2:
            self._watching_since = None
            return None
        if self._watching_since is None:
            self._watching_since = self._changed_at = now
        computing = sum(bool(worker.status and worker.status.prompt_backlog) for worker in workers)
        self._samples.append(_Sample(now, sum(map(self._decoding, workers)), computing))
        while self._samples[0].at < now - SHRINK_SECONDS:
            self._samples.popleft()
        change = self._choose(workers, now - self._watching_since, now)
        if change:
            self._changed_at = now
        return change

    def _choose(self, workers: list[Worker], watched: float, now: float) -> Change | None:
        prefills, decodes = ([w for w in workers if w.info.role == role] for role in ("prefill", "decode"))
        recent = fmean(sample.decoding for sample in self._samples if sample.at >= now - GROW_SECONDS)
        if now - self._changed_at >= GROW_SECONDS and recent > GROW_ABOVE * len(decodes):
            worker = max(_movable(prefills), key=lambda w: (w.decodes, -w.prompt_tokens), default=None)
            return Change(worker, "decode", "decode_full") if worker else None
        if watched < SHRINK_SECONDS or now - self._changed_at < SHRINK_PAUSE or len(decodes) < 2:
            return None
        has_spare = max(sample.decoding for sample in self._samples) < SHRINK_BELOW * (len(decodes) - 1)
        if has_spare and fmean(sample.computing for sample in self._samples) > BUSY * max(len(prefills), 0.5):
            worker = min(_movable(decodes), key=self._decoding, default=None)
            return Change(worker, "prefill", "prefill_busy") if worker else None
        return None

    def _decoding(self, worker: Worker) -> float:
        """The largest of its shares of pages, of running requests and of the gap limit."""
        status, info = worker.status, worker.info
        if status is None:
            return 0.0
        rows, context = status.decodes, status.decode_context
        room = max(context / (info.total_pages * info.page_size), rows / info.max_running)
        return max(room, self._costs.step_share(worker, rows, context))


def _movable(workers: list[Worker]) -> list[Worker]:
    return [worker for worker in workers if worker.status and not worker.status.role_is_pinned]
