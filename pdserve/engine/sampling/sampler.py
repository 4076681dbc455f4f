"""Turns hidden states into tokens, for plain steps and for those that verify drafts.

With drafts, a sequence has a row of logits before each draft and one after the last. Each row is sampled with
the noise that plain decoding would use there, and a draft is accepted while it equals that sample. So the
output is what plain decoding gives.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdserve.common.request import Logprob
from pdserve.engine.execution.inputs import upload
from pdserve.engine.sampling.logits_processors import LogitsProcessors
from pdserve.engine.sampling.logprobs import SCORE_ROWS, score
from pdserve.engine.sampling.masks import TokenMasks
from pdserve.engine.step import AcceptedDrafts, SlotStart, StepChunk, StepResult
from pdserve.kernels.interface import SamplingTable
from pdserve.models.interface import LanguageModel

LOWEST_TEMPERATURE = 1e-5  # below this, sampling is greedy
NO_SLOT = -1


class Drafts(NamedTuple):
    tokens: Tensor  # [sequence, width]
    offered: Tensor  # [sequence, width]: whether each is a real draft, and not padding
    counts: list[int]  # the same, by sequence


@dataclass
class Samples:
    """A step's samples, on their way to the host."""

    slots: list[int]
    drawn: Tensor  # [2, sequence * length]: tokens, and whether their logits were not finite
    length: int  # a sequence's rows
    wait: Callable[[], None]  # returns once the step has completed
    errors: dict[int, str]
    accepted: Tensor | None = None  # [sequence, 1]: how many drafts
    scored_rows: list[int] = field(default_factory=list)
    read_logprobs: Callable[[], list[Logprob]] = list

    def last_tokens(self) -> list[int]:
        self.wait()
        return self._last_of(self.drawn[0].tolist())

    def add_to(self, result: StepResult) -> None:
        """It works on lists, because each torch operation would hand the GIL to the launching thread."""
        self.wait()
        tokens, nonfinite = self.drawn.tolist()
        result.tokens, result.errors = self._last_of(tokens), self.errors
        logprobs = dict(zip(self.scored_rows, self.read_logprobs(), strict=True))
        if self.accepted is None:
            result.logprobs = {self.slots[row]: logprob for row, logprob in logprobs.items()}
            result.nonfinite.update(compress(self.slots, nonfinite))
            return
        for index, (slot, (count,)) in enumerate(zip(self.slots, self.accepted.tolist(), strict=False)):
            first = index * self.length
            scores = [logprobs[first + at] for at in range(count + 1) if first in logprobs]
            result.accepted[slot] = AcceptedDrafts(tokens[first : first + count], scores[:-1])
            if scores:
                result.logprobs[slot] = scores[-1]
            if any(nonfinite[first : first + count + 1]):  # the rows after a rejected draft are thrown away
                result.nonfinite.add(slot)

    def _last_of(self, tokens: list[int]) -> list[int]:
        if self.accepted is None:
            return tokens[: len(self.slots)]
        counts = self.accepted.tolist()[: len(self.slots)]
        return [tokens[index * self.length + count] for index, (count,) in enumerate(counts)]


class Sampler:
    def __init__(self, model: LanguageModel, slots: int, masks: TokenMasks, is_deterministic: bool) -> None:
        self._score = partial(score, orders_ties=is_deterministic)
        self._model, self._device = model, model.embedding.device
        kinds = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64)
        # The extra slot is for padding rows.
        self._table = SamplingTable(*(torch.zeros(slots + 1, dtype=k, device=self._device) for k in kinds))
        self._processors = LogitsProcessors(slots, model.spec.vocab_size, self._device, masks)
        self._top_logprobs: dict[int, int] = {}  # for the slots that want log-probabilities

    def start(self, starts: list[SlotStart]) -> None:
        """Take the settings of sequences that are new in their slots."""
        integers, reals, table = [], [], self._table
        for start in starts:
            sampling = start.sampling
            top_k = sampling.top_k if sampling.top_k < self._model.spec.vocab_size else 0
            temperature = sampling.temperature if sampling.temperature >= LOWEST_TEMPERATURE else 0.0
            integers.append((start.slot, top_k, sampling.seed))
            reals.append((temperature, sampling.top_p, sampling.min_p))
            self._processors.start(start)
            self._top_logprobs.pop(start.slot, None)
            if sampling.logprobs is not None or sampling.score_prompt_from:
                self._top_logprobs[start.slot] = sampling.logprobs or 0
        slots, top_ks, seeds = upload(np.array(integers, np.int64).T.copy(), self._device)
        table.top_k[slots], table.seed[slots] = top_ks.int(), seeds
        table.temperature[slots], table.top_p[slots], table.min_p[slots] = upload(
            np.array(reals).clip(max=1e30).astype(np.float32).T.copy(), self._device
        )

    def is_plain(self, slots: list[int]) -> bool:
        """Whether `draw` is all that these slots need: none has logits processors or log-probabilities."""
        return self._top_logprobs.keys().isdisjoint(slots) and not self._processors.serves_any(slots)

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """As `Kernels.sample`. Only the first rank samples, so the ranks can never disagree."""
        model = self._model
        if model.group.is_first_rank:
            drawn = model.kernels.sample(logits, slots, positions, self._table)
        else:
            drawn = slots.new_empty(2, len(slots))
        model.group.broadcast(drawn)
        return drawn

    def sample(
        self,
        hidden: Tensor,
        rows: tuple[Tensor, Tensor],
        slots: list[int],
        out: Tensor,
        wait: Callable[[], None],
        drafts: Drafts | None = None,
    ) -> tuple[Samples, Tensor | None]:
        """Sample each row of `hidden`, and leave each sequence's last token in `out` for the next step.

        `rows` has each row's slot and position, padding included, and `slots` each real sequence's slot.
        With drafts, the second result is how many were accepted.
        """
        length, owners, accepted = hidden.shape[0] // out.shape[0], slots, None
        if drafts:
            pairs = zip(slots, drafts.counts, strict=True)
            owners = [slot if at <= count else NO_SLOT for slot, count in pairs for at in range(length)]
        logits = self._model.logits(hidden)
        processed, errors = self._processors.apply(logits, owners, drafts.tokens if drafts else None)
        drawn = self.draw(processed, *rows)
        last = tokens = drawn[0]
        if drafts:
            by_sequence = tokens.view(-1, length)
            is_accepted = ((by_sequence[:, :-1] == drafts.tokens) & drafts.offered).cumprod(1)
            accepted = is_accepted.sum(1, keepdim=True)
            self._processors.record_drafts(drafts.tokens, is_accepted, slots)
            last = by_sequence.gather(1, accepted)[:, 0]
        out.copy_(last)
        samples = Samples(slots, drawn.to("cpu", non_blocking=True), length, wait, errors)
        if accepted is not None:
            samples.accepted = accepted.to("cpu", non_blocking=True)
        self._processors.record(out, slots, samples.last_tokens)
        if self._top_logprobs and (
            scored := [row for row, s in enumerate(owners) if s in self._top_logprobs]
        ):
            index = upload(np.array(scored), self._device)
            tops = [self._top_logprobs[owners[row]] for row in scored]
            samples.scored_rows = scored
            samples.read_logprobs = self._score(logits[index], tokens[index], tops)
        return samples, accepted

    def score_prompt(self, chunk: StepChunk, hidden: Tensor) -> Callable[[], list[Logprob]]:
        """The log-probabilities of the chunk's `score_targets`, given the hidden states of its tokens."""
        targets = upload(np.array(chunk.score_targets), self._device)
        top = self._top_logprobs.get(chunk.slot, 0)
        hidden = hidden[chunk.score_from - 1 - chunk.position :][: len(targets)]
        readers = [
            self._score(self._model.logits(rows), wanted, [top] * len(wanted))
            for rows, wanted in zip(hidden.split(SCORE_ROWS), targets.split(SCORE_ROWS), strict=True)
        ]
        return lambda: [logprob for read in readers for logprob in read()]
