"""What a router remembers of a request."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from pdserve.common.request import Delta, Failure, Job, Timings
from pdserve.router.dispatch.crashes import CrashBudget
from pdserve.router.workers.state import Worker, fitting

GROWTH_TOKENS = 256  # of a reply, counted as decode's room in advance; the rest shows in workers' reports


class Urgency(IntEnum):
    ON_TIME = 0
    DEFERRED = 1  # it will miss its first-token limit anyway, so it yields to those that need not
    OVERDUE = 2  # it has yielded for long enough


@dataclass(eq=False)
class Assignment:
    """A worker's part in a request, under an attempt number of its own."""

    worker: Worker
    attempt: int
    key: str = ""  # of the hand-off that a target waits for
    is_last_attempt: bool = False
    prompt_tokens: int = 0  # what it adds to its worker's load
    decode_tokens: int = 0

    def charge(self, prompt_tokens: int, decode_tokens: int) -> None:
        worker = self.worker
        if self.prompt_tokens and not prompt_tokens:
            worker.backlog.remove(self.attempt, worker.heard_at)
        worker.decodes += bool(decode_tokens) - bool(self.decode_tokens)
        worker.prompt_tokens += prompt_tokens - self.prompt_tokens
        worker.decode_tokens += decode_tokens - self.decode_tokens
        self.prompt_tokens, self.decode_tokens = prompt_tokens, decode_tokens


@dataclass(eq=False)
class RoutedRequest:
    job: Job
    number: int
    arrived_at: float
    generated: list[int] = field(default_factory=list)  # the token log
    source: Assignment | None = None  # holds the request now
    target: Assignment | None = None  # is to take it over
    retries: int = 0
    budget: CrashBudget | None = None  # shared with the other jobs of its HTTP request, if it has any
    move_due: float = 0.0  # when next to try moving it off a draining worker
    urgency: Urgency = Urgency.ON_TIME
    hashes: list[bytes] = field(default_factory=list)  # of its full pages, until it is placed
    withheld: Delta | None = None  # its first token, while the hand-off is under way

    # Its record, which is complete once `ending` is set.
    placed_at: float | None = None
    placed_by: str | None = None  # the reason for its first placement
    first_token_at: float | None = None
    last_token_at: float = 0.0
    max_itl: float = 0.0
    cached_tokens: int = 0
    timings: Timings = field(default_factory=Timings)
    ending: Literal["stop", "length", "failed", "cancelled"] | None = None
    failure: Failure | None = None

    @property
    def rank(self) -> tuple[int, int, int, int]:
        """Lower is placed first. A reply that has begun goes before any that has not."""
        if self.urgency is Urgency.OVERDUE and not self.generated:
            return 1, 0, 0, self.number
        return 0 if self.generated else 2, -self.job.sampling.priority, self.urgency, self.number

    @property
    def known(self) -> int:
        return len(self.job.prompt) + len(self.generated)

    @property
    def size(self) -> int:
        return len(self.job.prompt) + self.job.sampling.max_tokens

    @property
    def decodes(self) -> bool:
        """Whether more tokens may follow the one that its prefill gives."""
        return self.size - self.known > 1

    @property
    def footprint(self) -> int:
        return min(self.size, self.known + GROWTH_TOKENS)

    def is_on_last_attempt(self, max_retries: int) -> bool:
        return 0 < max_retries <= max(self.retries, self.budget.crashes if self.budget else 0)

    def usable(self, workers: list[Worker]) -> list[Worker]:
        """The workers that can hold it, and that its crash budget allows."""
        workers = fitting(workers, self.size)
        return self.budget.usable(workers) if self.budget else workers

    def is_sibling_of(self, other: "RoutedRequest") -> bool:
        fresh = self.job.sampling.has_siblings and not self.generated and not other.generated
        alike = self.budget is other.budget and self.size == other.size
        return fresh and alike and self.job.prompt == other.job.prompt
