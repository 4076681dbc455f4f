"""What changes logits before sampling: penalties, bias, a minimum length and grammars.

Each is rebuilt from a sequence's tokens when it takes a slot, so it is the same after a hand-off,
a preemption or a failover. Rows that use none of them cost nothing here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdserve.common.request import Sampling
from pdserve.engine.execution.inputs import upload
from pdserve.engine.sampling.masks import TokenMasks
from pdserve.engine.step import SlotStart

IN_PROMPT, GENERATED = 1, 2  # a token's history: bit 0 is set if it is in the prompt; the rest is a count
LARGEST = 1e30


@dataclass
class _Slot:
    sampling: Sampling
    penalised: bool
    generated: int


class LogitsProcessors:
    def __init__(self, slots: int, vocab_size: int, device: torch.device, masks: TokenMasks) -> None:
        self._device = device
        self._masks = masks
        self._slots: dict[int, _Slot] = {}
        self._history = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)
        self._bits = torch.arange(32, dtype=torch.int32, device=device)

    def start(self, start: SlotStart) -> None:
        sampling, generated = start.sampling, start.tokens[start.prompt_length :]
        penalised = bool(
            sampling.frequency_penalty or sampling.presence_penalty or sampling.repetition_penalty != 1
        )
        self._slots.pop(start.slot, None)
        if penalised:
            history = np.bincount(generated, minlength=self._history.shape[1]).astype(np.int32) * GENERATED
            history[start.tokens[: start.prompt_length]] |= IN_PROMPT
            self._history[start.slot] = upload(history, self._device)
        if penalised or sampling.logit_bias or sampling.grammar or sampling.min_tokens > len(generated):
            self._slots[start.slot] = _Slot(sampling, penalised, len(generated))

    def serves_any(self, slots: list[int]) -> bool:
        return not self._slots.keys().isdisjoint(slots)

    def apply(
        self, logits: Tensor, slots: list[int], drafts: Tensor | None = None
    ) -> tuple[Tensor, dict[int, str]]:
        """The logits to sample from, and the error of each slot whose grammar has failed.

        With `drafts` of [sequence, width], a sequence has a row before each draft and one after the last.
        """
        rows = [row for row, slot in enumerate(slots) if slot in self._slots] if self._slots else []
        if not rows:
            return logits, {}
        processed = logits.to(torch.float32, copy=True)
        states = [(row, self._slots[slots[row]]) for row in rows]
        self._penalise(
            processed, [(row, slots[row], state.sampling) for row, state in states if state.penalised], drafts
        )
        self._bias(processed, states)
        constrained = {row: slots[row] for row, state in states if state.sampling.grammar}
        return processed, self._mask(processed, constrained) if constrained else {}

    def record(self, tokens: Tensor, slots: list[int], wait: Callable[[], list[int]]) -> None:
        """Note a step's samples, which are still on the device."""
        if not self._slots:
            return
        states = [(row, self._slots[slot]) for row, slot in enumerate(slots) if slot in self._slots]
        for _, state in states:
            state.generated += 1
        if penalised := [(row, slots[row]) for row, state in states if state.penalised]:
            rows, penalised_slots = upload(np.array(penalised).T.copy(), self._device)
            self._history[penalised_slots, tokens[rows].long()] += GENERATED
        if constrained := {row: slots[row] for row, state in states if state.sampling.grammar}:
            self._masks.sampled(constrained, wait)

    def record_drafts(self, drafts: Tensor, is_accepted: Tensor, slots: list[int]) -> None:
        """Count accepted drafts for penalties. A request under a grammar or `min_tokens` has no drafts."""
        states = [(row, slot) for row, slot in enumerate(slots) if slot in self._slots]
        if penalised := [(row, slot) for row, slot in states if self._slots[slot].penalised]:
            rows, penalised_slots = upload(np.array(penalised).T.copy(), self._device)
            places = penalised_slots[:, None] * self._history.shape[1] + drafts[rows]
            self._history.view(-1).index_add_(
                0, places.flatten(), is_accepted[rows].int().flatten() * GENERATED
            )

    def _penalise(
        self, logits: Tensor, wanted: list[tuple[int, int, Sampling]], drafts: Tensor | None
    ) -> None:
        if not wanted:
            return
        rows, slots = upload(np.array([entry[:2] for entry in wanted]).T.copy(), self._device)
        strengths = [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for _, _, s in wanted]
        penalties = upload(np.array(strengths, np.float32).T.copy(), self._device)
        repetition, frequency, presence = penalties[..., None]
        history, values = self._history[slots], logits[rows]
        if drafts is not None:
            width = drafts.shape[1]
            is_before = torch.arange(width, device=self._device) < (rows % (width + 1))[:, None]
            history.scatter_add_(1, drafts[rows // (width + 1)].long(), is_before.int() * GENERATED)
        values = values.where(history == 0, torch.where(values > 0, values / repetition, values * repetition))
        counts = history // GENERATED
        values = (values - frequency * counts - presence * (counts > 0)).clamp_(-LARGEST, LARGEST)
        logits[rows] = values + 0 * logits[rows]  # the clamp must not hide a logit that came in infinite

    def _bias(self, logits: Tensor, states: list[tuple[int, _Slot]]) -> None:
        biases = {(row, token): bias for row, state in states for token, bias in state.sampling.logit_bias}
        for row, state in states:
            if state.generated < state.sampling.min_tokens:
                # Finite, so that a grammar which allows nothing else can still end.
                biases.update({(row, token): -LARGEST for token in state.sampling.stop_token_ids})
        if biases:
            rows, tokens = upload(np.array(list(biases)).T.copy(), self._device)
            logits[rows, tokens] += upload(np.array(list(biases.values()), np.float32), self._device)

    def _mask(self, logits: Tensor, slot_of_row: dict[int, int]) -> dict[int, str]:
        masks, errors = self._masks.take(list(slot_of_row.values()))
        rows, words = upload(np.array(list(slot_of_row)), self._device), upload(masks, self._device)
        allowed = ((words[..., None] >> self._bits) & 1).flatten(1)[:, : logits.shape[1]]
        logits[rows] += torch.where(allowed == 0, -math.inf, 0.0)  # added, so that a NaN stays one
        return errors
