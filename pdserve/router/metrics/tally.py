"""What one router process counts about its requests. The counts of several processes are added up.

prometheus-client's multiprocess mode cannot do this. It is a global switch, read from the environment on
import, it leaves files behind when a router is killed, and it has neither windows of time nor events.
"""

from collections.abc import Collection, Iterable

from msgspec import Raw, Struct, field, msgpack

from pdserve.router.metrics.histogram import Histogram, add_counts

SLICE_SECONDS = 5
HISTORY_SLICES = 60
KEPT_EVENTS = 50
MODEL_FIELDS = ("endings", "verdicts", "tokens", "delays", "placements")


def slice_at(monotonic: float) -> int:
    """The number of a time slice. All processes of a machine have the same monotonic clock."""
    return int(monotonic // SLICE_SECONDS)


class Tally(Struct, omit_defaults=True):
    """The counts of one time slice, or of several."""

    durations: dict[str, Histogram] = {}  # ttft, tpot, itl, longest_gap, e2e and the stages
    endings: dict[str, int] = {}
    refusals: dict[int, int] = {}  # by HTTP status
    verdicts: dict[str, int] = {}  # met or missed
    misses: dict[str, int] = {}  # by cause; one request can have several
    delays: dict[str, int] = {}  # requests that missed a latency SLO, by the stage that was too slow
    tokens: dict[str, int] = {}  # prompt, cached and output
    by_tenant: dict[tuple[str, str], int] = {}  # by its name, and the kind of token or "requests"
    by_model: dict[tuple[str, str, str, str], int] = {}  # by model, version, one of MODEL_FIELDS and its key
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

    def credit_to(self, model: str, version: str) -> None:
        """Count what this has so far as that model's."""
        for name in MODEL_FIELDS:
            self.by_model |= {
                (model, version, name, key): count for key, count in getattr(self, name).items()
            }

    def of_model(self, names: Collection[str]) -> "Tally":
        own = Tally()
        for (model, _, name, key), count in self.by_model.items():
            if model in names:
                add_counts(getattr(own, name), {key: count})
        return own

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


class ProcessStats(Struct):
    """What a process publishes for the others. Its replacement continues from it, so no counter falls."""

    queued: int = 0
    in_flight: int = 0
    total: Tally = field(default_factory=Tally)
    slices: dict[int, Raw] = {}  # encoded tallies, so that publishing does not encode the old ones again
    events: list[Event] = []  # about requests: every process sees the events of workers for itself

    def during(self, numbers: Iterable[int]) -> Tally:
        return Tally.sum(msgpack.decode(self.slices[n], type=Tally) for n in numbers if n in self.slices)

    def add(self, new: Tally, number: int) -> None:
        """Count `new` in the total, and in the time slice of that number."""
        current = msgpack.decode(self.slices[number], type=Tally) if number in self.slices else Tally()
        current.add(new)
        self.slices = {n: old for n, old in self.slices.items() if n >= number - HISTORY_SLICES}
        self.slices[number] = Raw(msgpack.encode(current))
        self.total.add(new)
        self.total.handoffs.clear()
