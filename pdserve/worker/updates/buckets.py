"""The buckets that a trainer has sent during one pause. Together they are one update."""

from pdserve.common.updates import FromTrainer


class PausedBuckets:
    def __init__(self) -> None:
        self.problem: str | None = None  # it outlasts the pause, until other weights are loaded
        self._refused: list[set[str]] = []
        self._has_loaded = False

    def begin(self) -> None:
        self._refused, self._has_loaded = [], False

    def refused(self, bucket: FromTrainer) -> None:
        self._refused.append({each.name for each in bucket.tensors})
        if self._has_loaded:
            self._judge()

    def loaded(self, bucket: FromTrainer) -> None:
        """A refused bucket has been sent again if this one shares a name with it."""
        names, self._has_loaded = {each.name for each in bucket.tensors}, True
        self._refused = [each for each in self._refused if names.isdisjoint(each)]
        self._judge()

    def _judge(self) -> None:
        name = min((name for each in self._refused for name in each), default="")
        advice = "send that bucket again, or continue and repeat the whole update"
        self.problem = (
            f"its weights are partly new, since {name[:200]} was refused: {advice}" if name else None
        )
