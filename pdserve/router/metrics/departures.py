"""Workers that died, remembered for a while so that an operator sees what is missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdserve.router.dispatch.outbox import Note
from pdserve.router.workers.state import Worker

KEPT_SECONDS = 300
MOST_KEPT = 64  # a worker that crashes in a loop has a new id each time


@dataclass
class Death:
    worker: Worker
    at: float
    reason: str
    is_replaced: bool = False


class Departures:
    def __init__(self) -> None:
        self._serving: dict[str, Worker] = {}  # those that have answered at least once
        self._deaths: dict[str, Death] = {}

    def observe(self, workers: Mapping[str, Worker], notes: Sequence[Note], now: float) -> None:
        """A worker that left after draining did not die."""
        for note in notes:
            worker = self._serving.pop(note.worker, None) if note.kind == "left" else None
            if worker and not worker.is_draining:
                reason = note.text.partition(": ")[2]
                self._deaths[worker.id] = Death(worker, now, reason)
                self._deaths = {death.worker.id: death for death in self.deaths(now)[-MOST_KEPT:]}
        for worker in workers.values():
            if worker.status and worker.id not in self._serving:
                self._serving[worker.id] = worker
                if not self._deaths.pop(worker.id, None):  # else only its connection had broken
                    self._replace_one(worker, now)

    def deaths(self, now: float) -> list[Death]:
        return [death for death in self._deaths.values() if now - death.at < KEPT_SECONDS]

    def _replace_one(self, newcomer: Worker, now: float) -> None:
        """Its role is only a preference, since adaptive placement may have changed the dead worker's."""
        missing = [death for death in self.deaths(now) if not death.is_replaced]
        if missing:
            min(missing, key=lambda death: death.worker.info.role != newcomer.info.role).is_replaced = True
