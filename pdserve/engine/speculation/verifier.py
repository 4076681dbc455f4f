"""The runner, with rounds: draft, verify and accept, all on the device.

Each row of a round is a chunk of its known token and its drafts. (As decodes, the rows of one slot would
race: the fused decode kernel stores KV in the launch that reads it.) The target is sampled after every
one of them, with the noise that plain decoding would use there, and a draft is accepted while it equals
that sample. So the output is what plain decoding gives.

The host plans the next step as if every draft was accepted. `_rejected` holds what it must take back.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdserve.common.request import Sampling
from pdserve.engine.execution.graphs import Graphs, round_up
from pdserve.engine.execution.inputs import Shape, upload
from pdserve.engine.execution.runner import LaunchedStep, LogprobReader, Runner
from pdserve.engine.sampling.logprobs import score
from pdserve.engine.sampling.masks import TokenMasks
from pdserve.engine.scheduling.draft_policy import RoundSizes
from pdserve.engine.speculation.drafters import ModelDrafter
from pdserve.engine.step import Accepted, Round, SlotStart, Step, StepChunk, StepResult
from pdserve.kernels.interface import Batch, Chunk, KernelLimits
from pdserve.models.decoder import Decoder, Passed

NO_SLOT = -1


def _shape(rows: int, width: int) -> Shape:
    return Shape(rows * (width + 1), 0, rows)


class RoundGraphs(Graphs):
    def __init__(self, sizes: RoundSizes) -> None:
        super().__init__(sizes.max_tokens, sizes.max_sequences)
        self._rows = sizes.rows
        self._shapes = [_shape(rows, width) for rows in sizes.rows for width in sizes.widths(rows)]

    @property
    def shapes(self) -> list[Shape]:
        return sorted(self._shapes, key=lambda shape: -shape.tokens)

    def fit(self, exact: Shape, context: int = 0) -> Shape | None:
        return self.pad(exact) if self._graphs else None

    def pad(self, exact: Shape) -> Shape:
        return _shape(round_up(self._rows, exact.chunks), exact.tokens // exact.chunks - 1)


class SpeculativeRunner(Runner):
    def __init__(
        self,
        model: Decoder,
        limits: KernelLimits,
        page_size: int,
        masks: TokenMasks,
        sizes: RoundSizes,
        drafter: ModelDrafter | None,
    ) -> None:
        """With no drafter, the drafts are the guesses that come with each step."""
        super().__init__(model, limits, page_size, masks)
        self._drafter = drafter
        self._rounds = RoundGraphs(sizes)
        ints = self._page_table.new_zeros
        self._offsets = torch.arange(max(sizes.most_drafts + 1, sizes.rows[-1]), device=self._device).int()
        # For each row: its drafts (-1 for padding), the position of its guess, and the guess.
        self._requests = ints(sizes.rows[-1], 2 * sizes.most_drafts + 3)
        self._verified = [ints(self._rounds.shapes[0].tokens) for _ in range(3)]  # tokens, slots, positions
        self._nothing = torch.zeros(1, device=self._device)
        self._no_decodes = ints(1)
        self._rejected = ints(limits.max_sequences + 1)  # by row of the last step, if that was a round
        self._after_round = False

    def attach(self, *pools: Tensor) -> None:
        super().attach(*pools)
        if self._drafter:
            self._drafter.attach(self.pools[1:])

    @torch.inference_mode()
    def run_largest_step(self) -> None:
        if self._drafter:
            self._drafter.warm_up()
        shape = self._rounds.shapes[0]
        costly = Sampling(1, presence_penalty=1, logprobs=1)
        self._start([SlotStart(slot, costly, [0], 1) for slot in range(shape.chunks)])
        self._run_on_scratch(shape)
        super().run_largest_step()

    @torch.inference_mode()
    def warm_up(self, capture_graphs: bool) -> None:
        def load_padding(shape: Shape) -> None:
            self._write_round(Step(), Round(0, []), shape)

        super().warm_up(capture_graphs)
        if capture_graphs:
            self._rounds.capture(load_padding, self._draft_and_verify)
        for shape in self._rounds.shapes if self._row_buckets else []:
            self._run_on_scratch(shape)

    def _run_on_scratch(self, shape: Shape) -> None:
        rows, width = shape.chunks, shape.tokens // shape.chunks - 1
        count = min(width, self._limits.context_length - 1)
        step = Step(decode_slots=[*range(rows)], decode_positions=[0] * rows, decode_tokens=[0] * rows)
        self.launch(replace(step, round=Round(width, [count] * rows))).result()

    def _execute(self, step: Step, passed: Passed | None) -> LaunchedStep:
        stop = self._start_stopwatch()
        launched = self._run_round(step, step.round) if step.round else super()._execute(step, passed)
        if self._drafter:
            # The drafter writes its pages after the step's last collective. Without one more, the first
            # rank could land the step, and order those pages copied, before another rank had written them.
            self.model.group.sum(self._nothing)
        self._after_round = step.round is not None
        launched.amendments.append(partial(_set_seconds, stop()))
        return launched

    def _write(self, step: Step, shape: Shape) -> tuple[list[Chunk], list[int]]:
        written = super()._write(step, shape)
        if self._after_round:
            self._inputs.rewind(shape, self._rejected)
        return written

    def _forward(self, shape: Shape, chunks: list[Chunk] | None = None, passed: Passed | None = None) -> None:
        super()._forward(shape, chunks, passed)
        if self._drafter and (shape.chunks or self._drafter.follows_plain_steps):
            batch = self._inputs.batch(shape, chunks)
            self._drafter.follow(self._inputs.token_ids(shape), batch)
            self._drafter.keep(batch)

    def _run_round(self, step: Step, wanted: Round) -> LaunchedStep:
        if wanted.catch_up:
            self._catch_up(wanted.catch_up)
        shape = _shape(len(wanted.counts), wanted.width)
        if self._row_buckets:  # on a GPU, keep to shapes that start-up has seen
            shape = self._rounds.pad(shape)
        if padded := self._rounds.fit(shape):
            self._write_round(step, wanted, padded)
            self._rounds.replay(padded)
        else:
            self._write_round(step, wanted, shape)
            self._draft_and_verify(shape)
        return self._accept(step.decode_slots, wanted.counts, padded or shape)

    def _catch_up(self, chunks: list[StepChunk]) -> None:
        """In as few passes of the drafter as hold them, outside any graph."""
        assert self._drafter
        passes, room = list[Step](), 0
        for chunk in chunks:
            while chunk.tokens:
                if not room:
                    passes.append(Step())
                    room = self._limits.max_tokens
                tokens, rest = chunk.tokens[:room], chunk.tokens[room:]
                passes[-1].chunks.append(chunk._replace(tokens=tokens))
                chunk, room = chunk._replace(position=chunk.position + room, tokens=rest), room - len(tokens)
        for step in passes:
            shape = Shape(sum(len(chunk.tokens) for chunk in step.chunks), 0, len(step.chunks))
            placed, _ = self._inputs.write(step, shape)
            self._drafter.follow(self._inputs.token_ids(shape), self._inputs.batch(shape, placed))

    def _write_round(self, step: Step, wanted: Round, shape: Shape) -> None:
        rows = shape.chunks
        self._write(step, Shape(rows, rows, 0))
        requests = np.zeros((rows, self._requests.shape[1]), np.int32)
        requests[:, 0] = wanted.counts + [-1] * (rows - len(wanted.counts))
        for row, position, tokens in wanted.guesses:
            requests[row, 1:] = position, *tokens
        self._requests[:rows] = upload(requests, self._device)

    def _draft_and_verify(self, shape: Shape) -> None:
        """A round's graph. It leaves hidden states in `_hidden`, and what they are of in `_verified`."""
        rows, length = shape.chunks, shape.tokens // shape.chunks
        known, batch = (
            self._inputs.token_ids(Shape(rows, rows, 0)),
            self._inputs.batch(Shape(rows, rows, 0), None),
        )
        tokens, slots, positions = (flat[: shape.tokens].view(rows, length) for flat in self._verified)
        counts, offsets = self._requests[:rows, 0], self._offsets[:length]
        unused = offsets > counts[:, None]
        slots.copy_(batch.slots[:, None]).masked_fill_(unused, self._limits.max_sequences)
        torch.add(batch.positions[:, None], offsets, out=positions).masked_fill_(unused, 0)
        if self._drafter:
            by_place = zip(positions.t().contiguous()[:-1], slots.t().contiguous(), strict=False)
            chain = [replace(batch, positions=at, slots=of) for at, of in by_place]
            drafts = self._drafter.draft(known, chain, partial(self._choose, chain))
            torch.stack([known, *drafts], 1, out=tokens)
        else:
            start, guesses = self._requests[:rows, 1:2], self._requests[:rows, 2:]
            index = (positions[:, 1:] - start).clamp_(0, guesses.shape[1] - 1)
            torch.cat([known[:, None], guesses.gather(1, index.long())], 1, out=tokens)
        chunks = torch.stack([self._offsets[:rows] * length, counts + 1, batch.slots, batch.positions], 1)
        verified = self._as_batch(slots, positions, chunks)
        self.model.forward(tokens.view(-1), self._hidden[: shape.tokens], verified, self._caches)
        if self._drafter:
            self._drafter.follow(tokens.view(-1), verified)

    def _as_batch(self, slots: Tensor, positions: Tensor, chunks: Tensor) -> Batch:
        return Batch(positions.view(-1), slots.view(-1), self._page_table, self._no_decodes, 0, chunks, None)

    def _choose(self, chain: list[Batch], index: int, logits: Tensor) -> Tensor:
        return self._draw(logits, chain[index].slots, chain[index].positions)[0]

    def _draw(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """As `Kernels.sample`, after `positions`. One rank samples, so the ranks can never disagree."""
        if self.model.group.leads:
            drawn = self.model.kernels.sample(logits, slots, positions + 1, self._table)
        else:
            drawn = slots.new_empty(2, len(slots))
        self.model.group.broadcast(drawn)
        return drawn

    def _accept(self, row_slots: list[int], counts: list[int], shape: Shape) -> LaunchedStep:
        rows, length, launched = shape.chunks, shape.tokens // shape.chunks, LaunchedStep()
        tokens, slots, positions = (flat[: shape.tokens].view(rows, length) for flat in self._verified)
        owners = [
            slot if index <= count else NO_SLOT
            for slot, count in zip(row_slots, counts, strict=True)
            for index in range(length)
        ]
        logits = self.model.logits(self._hidden[: shape.tokens])
        adjusted, launched.errors = self._adjuster.adjust(logits, owners, tokens[:, 1:])
        samples, nonfinite = self._draw(adjusted, slots.view(-1), positions.view(-1)).view(2, rows, length)
        offered, offsets = self._requests[:rows, 0], self._offsets[:length]
        hits = (samples[:, :-1] == tokens[:, 1:]) & (offsets[1:] <= offered[:, None])
        accepted = hits.cumprod(1).sum(1, keepdim=True)
        last = self._inputs.sampled[:rows].copy_(samples.gather(1, accepted)[:, 0])
        self._rejected[:rows] = offered - accepted[:, 0]
        rejected = offsets > accepted
        if self._drafter:
            final = slots.masked_fill(rejected, self._limits.max_sequences)
            self._drafter.keep(self._as_batch(final, positions, self._requests[:rows]))
        if not self.model.group.leads:
            return launched
        outcome = torch.cat([last[:, None], accepted, nonfinite, samples], 1).to("cpu", non_blocking=True)
        launched.host_tokens = outcome[: len(counts), 0]
        self._adjuster.record(last, row_slots, launched.tokens)
        self._adjuster.record_drafts(tokens[:, 1:], rejected[:, 1:], row_slots)
        scored = [row for row, slot in enumerate(owners) if slot in self._alternatives]
        read: LogprobReader = list
        if scored:
            index, tops = (
                upload(np.array(scored), self._device),
                [self._alternatives[owners[r]] for r in scored],
            )
            read = score(logits[index], samples.view(-1)[index], tops)
        launched.amendments.append(partial(_add_runs, row_slots, outcome, scored, read))
        return launched

    def _start_stopwatch(self) -> Callable[[], Callable[[], float]]:
        """A call that stops it, and returns another that reads it once the step has landed."""
        if self._device.type != "cuda":
            began = time.perf_counter()
            return lambda: partial(float, time.perf_counter() - began)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()

        def stop() -> Callable[[], float]:
            end.record()
            return lambda: start.elapsed_time(end) / 1000

        return stop


def _set_seconds(read: Callable[[], float], result: StepResult) -> None:
    result.seconds = read()


def _add_runs(
    slots: list[int], outcome: Tensor, scored: list[int], read: LogprobReader, result: StepResult
) -> None:
    logprobs = dict(zip(scored, read(), strict=True))
    for row, (slot, (_, accepted, *rest)) in enumerate(zip(slots, outcome.tolist(), strict=False)):
        nonfinite, samples = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        if any(nonfinite[: accepted + 1]):  # what follows a rejected draft is thrown away
            result.nonfinite.add(slot)
        first = row * len(samples)
        run = result.accepted[slot] = Accepted(samples[:accepted], [])
        if first in logprobs:
            run.logprobs.extend(logprobs[index] for index in range(first, first + accepted))
            result.logprobs[slot] = logprobs[first + accepted]
