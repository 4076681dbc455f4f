"""A request as one worker sees it: tokens that are known, and how many of them have KV."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from pdserve.common.messages import Leg, Limits
from pdserve.common.request import Logprob, PromptReport, Sampling, Timings

Rank = tuple[bool, int, float, int]


class State(Enum):
    WAITING = auto()  # queued, and holding nothing
    RECEIVING = auto()  # holding pages that a peer, or the host tier, fills
    RUNNING = auto()
    PREEMPTED = auto()  # goes back to WAITING once its launched steps have landed
    ENDED = auto()  # its pages go back once its launched steps have landed


@dataclass(eq=False, slots=True)
class Sequence:
    leg: Leg
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    arrived_at: float = 0.0
    limits: Limits | None = None

    state: State = State.WAITING
    rank: Rank = (False, 0, 0.0, 0)  # lower is served first
    slot: int = -1  # its row in the runner's tables
    pages: list[int] = field(default_factory=list)
    borrowed: list[int] = field(default_factory=list)  # a sibling's partial page, copied in the first step
    hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # pages offered to the prefix cache
    installed: int = 0  # pages that the runner has been told of

    computed: int = 0  # tokens whose KV is in the pool
    planned: int = 0  # the same, counting launched steps
    pending: int = 0  # tokens that launched steps sample, and that are not yet in `tokens`
    in_flight: int = 0  # launched steps
    gained: int = 1  # tokens that its latest step added
    undrafted_from: int | None = None  # the first position with KV for which a drafter has none
    export_at: int | None = None  # it pauses once this many tokens have KV
    import_length: int = 0  # if not 0, admission reserves pages for this much of a peer's KV

    finish: Literal["stop", "length", "error", "failed"] | None = None
    error: str = ""
    logprobs: list[Logprob] = field(default_factory=list)  # of the tokens generated here
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    report: PromptReport | None = None  # set with the first token that this worker emits
    cached_tokens: int | None = None
    admitted_at: float | None = None
    timings: Timings = field(default_factory=Timings)

    @property
    def due(self) -> float:
        return self.arrived_at + self.limits.due if self.limits else 0.0

    @property
    def kv_limit(self) -> int:
        """Most tokens that will have KV here. The last token of a reply never needs any."""
        natural = self.prompt_length + self.sampling.max_tokens - 1
        return natural if self.export_at is None else min(natural, self.export_at)

    @property
    def score_from(self) -> int | None:
        """The next prompt position whose log-probability is owed."""
        first = self.sampling.score_prompt_from
        if first is None or self.report is not None or self.import_length:
            return None
        return first + len(self.prompt_logprobs)

    def make_report(self) -> PromptReport:
        scored = None if self.sampling.score_prompt_from is None else self.prompt_logprobs
        self.report = PromptReport(self.cached_tokens or 0, scored)
        return self.report

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            self.finish = "stop"
        elif len(self.tokens) - self.prompt_length >= self.sampling.max_tokens:
            self.finish = "length"


def unfit(seq: Sequence, vocab_size: int, longest_request: int) -> str | None:
    """Why the engine cannot run this sequence, if it cannot."""
    sampling = seq.sampling
    if not 0 < seq.prompt_length <= len(seq.tokens) < seq.prompt_length + sampling.max_tokens:
        return "the request has no prompt, or nothing left to generate"
    if seq.prompt_length + sampling.max_tokens > longest_request:
        return (
            f"{seq.prompt_length} prompt tokens and {sampling.max_tokens} new ones exceed the limit of "
            f"{longest_request}"
        )
    named = [*sampling.stop_token_ids, *(token for token, _ in sampling.logit_bias)]
    for token in (min(seq.tokens), max(seq.tokens), *named):
        if not 0 <= token < vocab_size:
            return f"token id {token} is outside the vocabulary of {vocab_size}"
    return None
