"""One router process's count of its own requests. Those of several processes add up to the router's."""

from collections.abc import Iterable

from msgspec import Struct

from pdserve.common.request import Timings
from pdserve.observe.histogram import Histogram, add_counts

SLICE_SECONDS = 5
HISTORY_SLICES = 60
KEPT_EVENTS = 50
STAGES = ("queue", "prefill", "transfer", "first_decode")


def stages_ms(timings: Timings) -> dict[str, float]:
    """The stages that happened."""
    spans = (timings.queue_ms, timings.prefill_ms, timings.transfer_ms, timings.first_decode_ms)
    return {stage: round(ms, 2) for stage, ms in zip(STAGES, spans, strict=True) if ms is not None}


def slice_at(monotonic: float) -> int:
    """The processes of one machine share this clock, so their slices line up."""
    return int(monotonic // SLICE_SECONDS)


class Tally(Struct, omit_defaults=True):
    """What happened in some stretch of time."""

    durations: dict[str, Histogram] = {}  # ttft, tpot, itl, longest_gap, e2e and the stages
    endings: dict[str, int] = {}
    refusals: dict[int, int] = {}  # by HTTP status
    verdicts: dict[str, int] = {}  # met or missed
    misses: dict[str, int] = {}  # by cause; one request can have several
    tokens: dict[str, int] = {}  # prompt, cached and output
    events: dict[str, int] = {}
    placements: dict[str, int] = {}  # by reason
    role_changes: dict[str, int] = {}
    handoffs: dict[str, int] = {}  # by "sender receiver"; only in slices, since workers come and go

    def duration(self, name: str) -> Histogram:
        if name not in self.durations:
            self.durations[name] = Histogram()
        return self.durations[name]

    def add(self, other: "Tally") -> None:
        for name, histogram in other.durations.items():
            self.duration(name).add(histogram)
        for name in self.__struct_fields__[1:]:
            add_counts(getattr(self, name), getattr(other, name))

    @classmethod
    def sum(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.add(tally)
        return total

    @property
    def attainment(self) -> float | None:
        judged = sum(self.verdicts.values())
        return self.verdicts.get("met", 0) / judged if judged else None


class Event(Struct):
    time: float  # seconds since 1970
    kind: str
    text: str


class Share(Struct):
    """A process's figures, as it gives them to the other processes of its router."""

    queued: int = 0
    in_flight: int = 0
    totals: dict[str, tuple[int, Tally]] = {}  # by process, dead ones too; the higher number is the newer
    slices: dict[int, Tally] = {}
    events: list[Event] = []  # about requests: every process sees the events of workers for itself

    @property
    def total(self) -> Tally:
        return Tally.sum(tally for _, tally in self.totals.values())

    def add(self, other: "Share") -> None:
        self.queued += other.queued
        self.in_flight += other.in_flight
        for process, theirs in other.totals.items():
            if process not in self.totals or theirs[0] > self.totals[process][0]:
                self.totals[process] = theirs
        for number, tally in other.slices.items():
            self.slices.setdefault(number, Tally()).add(tally)
        self.events += other.events

    def during(self, numbers: range) -> Tally:
        return Tally.sum(self.slices[number] for number in numbers if number in self.slices)
