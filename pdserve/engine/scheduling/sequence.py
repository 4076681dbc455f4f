"""A request as the engine sees it: what was asked, how far the scheduler has got, and what each step adds."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from pdserve.cache.sequence import SequenceCache
from pdserve.common.request import Limits, Logprob, PromptReport, Sampling
from pdserve.common.tenants import Flow

# "error" is the request's fault, such as a grammar that allows no token. "failed" is the model's.
Finish = Literal["stop", "length", "error", "failed"]


@dataclass(frozen=True, slots=True)
class Request:
    prompt_length: int
    sampling: Sampling
    arrived_at: float = 0.0
    limits: Limits | None = None
    flow: Flow = Flow()  # noqa: RUF009

    @property
    def due(self) -> float:
        """The deadline for its TTFT."""
        return self.arrived_at + self.limits.due if self.limits else 0.0

    @property
    def kv_length(self) -> int:
        """The most tokens that will have KV. The last token of a reply never needs any."""
        return self.prompt_length + self.sampling.max_tokens - 1

    def problem(self, tokens: list[int], vocab_size: int, longest_request: int) -> str | None:
        """Why the engine cannot continue this request from `tokens`, if it cannot."""
        prompt, sampling = self.prompt_length, self.sampling
        if not 0 < prompt <= len(tokens) < prompt + sampling.max_tokens:
            return "the request has no prompt, or nothing left to generate"
        if prompt + sampling.reply_tokens > longest_request:
            wanted = f"{prompt} prompt tokens and {sampling.reply_tokens} new ones"
            return f"{wanted} exceed the limit of {longest_request}"
        if sampling.images and sampling.images[-1].end >= prompt:
            return "the prompt ends within an image"
        named = [*sampling.stop_token_ids, *(token for token, _ in sampling.logit_bias)]
        named += sampling.pooling.labels if sampling.pooling else ()
        for token in (min(tokens), max(tokens), *named):
            if not 0 <= token < vocab_size:
                return f"token id {token} is outside the vocabulary of {vocab_size}"
        return None


class State(Enum):
    WAITING = auto()  # queued, with no pages
    RECEIVING = auto()  # a peer, or the host tier, is filling its pages
    RUNNING = auto()
    PREEMPTED = auto()  # goes back to WAITING once its steps in flight have completed
    ENDED = auto()  # its pages are freed once its steps in flight have completed


class QueueKey(NamedTuple):
    """A place in the queue. Lower is served first."""

    is_new: bool  # False for a reply that has begun elsewhere, and for a request that has waited too long
    negated_priority: int
    due: float
    turn: float  # in fair queuing
    arrival: int


@dataclass(eq=False, slots=True)
class Sequence:
    """The scheduler's progress with a request. Others may read it; only the scheduler changes it."""

    request: Request
    tokens: list[int]  # the prompt, then the reply so far
    cache: SequenceCache = field(init=False)
    kv_limit: int = field(init=False)  # no step computes KV beyond this many tokens

    state: State = State.WAITING
    order: QueueKey = QueueKey(False, 0, 0.0, 0.0, 0)  # noqa: RUF009
    slot: int = -1  # its row in the runner's tables
    is_new_in_slot: bool = False  # the runner has not been told of it yet
    computed: int = 0  # tokens whose KV is in the pool
    planned: int = 0  # the same, counting steps in flight
    pending: int = 0  # tokens that steps in flight sample, and that are not yet in `tokens`
    in_flight: int = 0  # steps
    pause_at: int | None = None  # it stops for a hand-off once this many tokens have KV
    incoming: int = 0  # tokens whose KV a peer has yet to send
    cached_tokens: int | None = None  # of the prompt, at its first admission
    owes_report: bool = True  # its `PromptReport` has yet to go out, with the first token
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    finish: Finish | None = None

    def __post_init__(self) -> None:
        sampling = self.request.sampling
        self.cache = SequenceCache(
            self.tokens,
            self.request.prompt_length,
            sampling.has_siblings,
            sampling.cache_scope,
            sampling.images,
        )
        self.cache.shared_prefix = sampling.pooling.shared if sampling.pooling else 0
        self.kv_limit = self.request.kv_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.request.prompt_length

    @property
    def unplanned(self) -> int:
        """Tokens that no step has been given yet, counting those that steps in flight will sample."""
        return len(self.tokens) + self.pending - self.planned

    @property
    def is_decode(self) -> bool:
        return self.unplanned == 1 and not self.request.sampling.pooling  # only chunks are pooled

    @property
    def score_from(self) -> int | None:
        """The next prompt position whose log-probability is wanted."""
        first = self.request.sampling.score_prompt_from
        return first + len(self.prompt_logprobs) if first is not None and self.owes_report else None


@dataclass(slots=True)
class Advance:
    """What a completed step did for one sequence."""

    seq: Sequence
    tokens: list[int]  # the last ones of `seq.tokens`; none if it failed
    logprobs: list[Logprob] | None = None
    report: PromptReport | None = None  # with the first token
    error: str = ""
