"""The steps of a pause, of an update of the weights and of a release of memory, for one version's workers.

Each is a generator with no sockets or clock: it yields a question for workers, and is sent their answers.
The router's routes and the fault simulation run the same ones.

An update has four steps. Every worker checks the source; holds, until it has no request; loads; and is given
the new record. Only that record names the new weights, so a router that dies sooner leaves no worker serving
them under the old name, or the old ones under the new.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterable
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from pdserve.common.errors import Refused
from pdserve.common.messages import Answer, Updated
from pdserve.common.updates import (
    GROUP_SECONDS,
    Control,
    Discard,
    DryRun,
    Finish,
    FromDisk,
    FromTrainer,
    Hold,
    JoinGroup,
    LeaveGroup,
    LoadWeights,
    MemoryTag,
    SetControl,
    SetMemory,
    TaskReport,
    UpdateStep,
    WeightsRecord,
)
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.workers.updates import weights_of

QUICK_SECONDS = 30.0
HOLD_SECONDS = 600.0  # for running requests to finish
LOAD_SECONDS = 1800.0  # to download, check or load a checkpoint
KEPT_LABELS = 32  # a worker that starts with one of so many latest labels is known to belong to the version


class Ask(NamedTuple):
    workers: list[str]
    step: UpdateStep
    seconds: float


T = TypeVar("T")
Steps = Generator[Ask, dict[str, Answer], T]


def _reports(answers: dict[str, Answer]) -> dict[str, TaskReport]:
    return {
        id: each.report if isinstance(each, Updated) else TaskReport(each.error)
        for id, each in answers.items()
    }


def _by_cause(causes: dict[str, str]) -> str:
    workers: dict[str, list[str]] = {}
    for worker_id, cause in causes.items():
        workers.setdefault(cause, []).append(worker_id)
    return "; ".join(f"on {', '.join(ids)}: {cause}" for cause, ids in workers.items())


class Updater:
    def __init__(self, dispatcher: Dispatcher, first_label: str, name: str) -> None:
        """`name` is new for each operation, among all routers."""
        self._dispatcher, self._membership = dispatcher, dispatcher.membership
        self._tracker, self._first_label, self._name = dispatcher.membership.updates, first_label, name
        self._leaving = {id for id, worker in self._membership.workers.items() if worker.is_draining}

    def pause(self, mode: Literal["abort", "retract", "in_place"]) -> Steps[None]:
        pause = "in_place" if mode == "in_place" else "retract"
        yield from self._change(lambda now: replace(now, pause=pause, aborts=now.aborts + (mode == "abort")))

    def resume_generation(self) -> Steps[None]:
        yield from self._change(lambda now: replace(now, pause=None))
        workers = [self._membership.workers[id] for id in self._workers()]
        problems = {worker.id: problem for worker in workers if (problem := self._tracker.outage(worker))}
        if len(problems) == len(workers):
            raise Refused(
                409, f"Generation is no longer paused, but no worker can serve: {_by_cause(problems)}."
            )

    def release(self, tags: frozenset[MemoryTag]) -> Steps[None]:
        yield from self._require(
            Ask(self._workers(), DryRun(SetMemory(tags)), QUICK_SECONDS), "Nothing was released"
        )
        # Attention sets compute for each other, so all must have stopped before any releases.
        pause = self._tracker.control.pause
        yield from self._change(lambda now: replace(now, pause="retract"))
        yield from self._change(lambda now: replace(now, pause=pause, released=now.released | tags))

    def resume_memory(self, tags: frozenset[MemoryTag]) -> Steps[str | None]:
        """Returns a warning if weights came back empty. That is no failure: a trainer sends them next."""
        yield from self._change(lambda now: replace(now, released=now.released - tags))
        workers = self._membership.reachable
        problems = {worker.id: problem for worker in workers if (problem := self._tracker.problem(worker))}
        return f"Not every worker can serve yet: {_by_cause(problems)}." if problems else None

    def join_group(self, join: JoinGroup, rank_offset: int) -> Steps[dict[str, int]]:
        """Returns each worker's first rank in the group."""
        first_ranks, end = {}, rank_offset
        for worker_id in self._workers():
            info = self._membership.workers[worker_id].info
            first_ranks[worker_id], end = end, end + info.tp_size * info.pp_size
        if end > join.world_size:
            message = f"The workers have {end - rank_offset} ranks, so `world_size` must be at least {end}."
            raise Refused(400, message, "world_size")
        step = replace(join, first_ranks=first_ranks)
        yield from self._require(
            Ask([*first_ranks], step, GROUP_SECONDS + QUICK_SECONDS), "The group was not formed"
        )
        return first_ranks

    def leave_group(self, group: str) -> Steps[None]:
        yield from self._require(
            Ask(self._workers(), LeaveGroup(group), QUICK_SECONDS), "The group was not left"
        )

    def update(
        self,
        source: FromDisk | FromTrainer | None,
        label: str | None,
        aborts: bool,
        keeps_paused: bool = False,
    ) -> Steps[int]:
        """With no source, only the label changes. Returns how many of this router's requests wait for it."""
        workers = yield from self._check(source)
        record = None
        try:
            try:
                hold = Ask(workers, Hold(self._name, retracts=aborts), HOLD_SECONDS)
                held = yield from self._require(hold, "The weights are unchanged")
                continues = self._tracker.control.holds
                if aborts or keeps_paused:
                    pause = self._tracker.control.pause or ("retract" if keeps_paused else None)
                    yield from self._change(lambda now: replace(now, pause=pause, aborts=now.aborts + aborts))
            except Refused:
                if isinstance(source, FromTrainer):
                    yield Ask(workers, Discard(source), QUICK_SECONDS)
                raise
            waiting, current = len(self._dispatcher.requests), self._current(held)
            reports = {}
            if source:
                reports = _reports((yield Ask([*held], LoadWeights(self._name, source), LOAD_SECONDS)))
            record = self._new_record(source, label, reports, current, continues)
        except Exception:
            yield Ask(workers, Finish(self._name, None), QUICK_SECONDS)
            raise
        yield Ask(list(dict.fromkeys(workers + self._workers())), Finish(self._name, record), QUICK_SECONDS)
        if errors := self._errors(reports):
            outcome = "The others have the new weights, and these" if record else "These"
            raise Refused(
                400,
                f"The update failed {_by_cause(errors)}. {outcome} serve only if they have the version's "
                "present weights: see /workers.",
            )
        if not record or self._tracker.edition < record.edition:
            raise Refused(503, "Every worker left during the update: call it again when there are others.")
        return waiting

    def _workers(self) -> list[str]:
        return sorted(worker.id for worker in self._membership.reachable)

    def _errors(self, reports: dict[str, TaskReport]) -> dict[str, str]:
        """A worker that drains may exit at any moment, which fails nothing."""
        return {
            id: report.error for id, report in reports.items() if report.error and id not in self._leaving
        }

    def _require(self, ask: Ask, outcome: str) -> Steps[dict[str, TaskReport]]:
        """The reports of those that succeeded. Raises unless that is all of them."""
        if not ask.workers:
            raise Refused(503, "No worker is ready.")
        reports = _reports((yield ask))
        if errors := self._errors(reports):
            raise Refused(400, f"{outcome}: {_by_cause(errors)}.")
        if not (succeeded := {id: report for id, report in reports.items() if not report.error}):
            raise Refused(503, f"{outcome}: every worker has left.")
        return succeeded

    def _change(self, change: Callable[[Control], Control]) -> Steps[None]:
        # The caller's previous call may have gone to another router, so hear from the workers first.
        yield Ask(self._workers(), Finish("", None), QUICK_SECONDS)
        now = self._tracker.control
        control = replace(change(now), edition=(now.edition[0] + 1, self._name))
        yield from self._require(Ask(self._workers(), SetControl(control), LOAD_SECONDS), "It failed")
        if self._tracker.control != control:
            raise Refused(409, "Another call has paused, continued, released or resumed at the same time.")

    def _check(self, source: FromDisk | FromTrainer | None) -> Steps[list[str]]:
        """Returns the workers that take part."""
        ask = Ask(self._workers(), DryRun(source) if source else Finish("", None), LOAD_SECONDS)
        if not isinstance(source, FromTrainer):
            return [*(yield from self._require(ask, "The weights are unchanged"))]
        reports = _reports((yield ask))
        members = max((report.members for report in reports.values()), key=len, default=[])
        absent = [id for id in members if not (id in reports and reports[id].members)]
        if absent or not members:
            cause = f"{', '.join(absent)} has left the group" if members else "No worker is in the group"
            if error := next((report.error for report in reports.values() if report.error), None):
                raise Refused(400, f"The weights are unchanged: {error}.")
            raise Refused(400, f"{cause} ({source.group}): call /init_weights_update_group.", "group_name")
        reports = {id: reports[id] for id in members}
        unknown = set.intersection(*(set(report.unknown) for report in reports.values()))
        if (errors := {id: report.error for id, report in reports.items() if report.error}) or unknown:
            yield Ask(members, Discard(source), QUICK_SECONDS)
            cause = _by_cause(errors) or f"the model has no tensor {min(unknown)[:200]!r}"
            raise Refused(400, f"The weights are unchanged: {cause}.")
        return members

    def _current(self, worker_ids: Iterable[str]) -> dict[str, dict[str, str]]:
        """Those of the workers that have the version's weights, with their checksums."""
        workers = filter(None, map(self._membership.workers.get, worker_ids))
        statuses = ((w.id, weights_of(w)) for w in workers if not self._tracker.problem(w))
        return {id: status.record.checksums for id, status in statuses if status}

    def _new_record(
        self,
        source: FromDisk | FromTrainer | None,
        label: str | None,
        reports: dict[str, TaskReport],
        current: dict[str, dict[str, str]],
        continues: bool,
    ) -> WeightsRecord | None:
        """None if no worker has the new weights."""
        loaded = (
            {id: report.checksums for id, report in reports.items() if not report.error}
            if source
            else current
        )
        # A trainer may send only some tensors, which does not make a worker that was behind equal the others.
        votes = [loaded[id] for id in loaded if id in current] or list(loaded.values())
        if not votes:
            return None
        ((winner, _),) = Counter(tuple(sorted(each.items())) for each in votes).most_common(1)
        old = self._tracker.record or WeightsRecord(self._tracker.edition, {}, (self._first_label,))
        count, (first, *later) = old.edition[0] + 1, old.labels
        if label and label != old.labels[-1]:
            later = [*(each for each in later if each != label), label][-KEPT_LABELS:]
        checkpoint = source if isinstance(source, FromDisk) else None if source else old.checkpoint
        since = old.continues_from if continues else count
        return WeightsRecord((count, self._name), dict(winner), (first, *later), checkpoint, since)
