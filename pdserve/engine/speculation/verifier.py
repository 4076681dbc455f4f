"""Runs a round on the device: draft, verify with the target model, and accept.

Each sequence is verified as a chunk of its known token and its drafts. As decodes, its rows would race: the
fused decode kernel stores KV in the launch that reads it.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdserve.engine.execution.graphs import CudaGraphs, round_up
from pdserve.engine.execution.inputs import Shape, StepInputs, upload
from pdserve.engine.execution.launched import LaunchedStep
from pdserve.engine.sampling.sampler import Drafts, Sampler
from pdserve.engine.scheduling.draft_policy import RoundSizes
from pdserve.engine.speculation.drafters import ModelDrafter
from pdserve.engine.step import Round, Step, StepChunk
from pdserve.kernels.interface import Batch
from pdserve.models.interface import LanguageModel


def _shape(rows: int, width: int) -> Shape:
    return Shape(rows * (width + 1), 0, rows)


class Verifier:
    def __init__(
        self,
        model: LanguageModel,
        inputs: StepInputs,
        hidden: Tensor,
        sampler: Sampler,
        sizes: RoundSizes,
        drafter: ModelDrafter | None,
    ) -> None:
        self._model, self._inputs, self._hidden, self._sampler = model, inputs, hidden, sampler
        self._sizes, self._drafter, self._rows = sizes, drafter, sizes.rows
        self._padding_slot = sizes.max_sequences
        shapes = [_shape(rows, width) for rows in self._rows for width in sizes.widths(rows)]
        self._shapes = sorted(shapes, key=lambda shape: -shape.tokens)
        self._graphs, self._keeping_graphs = CudaGraphs(), CudaGraphs()
        ints = inputs.sampled.new_zeros
        self._offsets = torch.arange(max(sizes.most_drafts + 1, self._rows[-1]), device=hidden.device).int()
        # For each row: how many drafts it has (-1 for padding), the position of its n-gram, and the n-gram.
        self._requests = ints(self._rows[-1], 2 * sizes.most_drafts + 3)
        self._verified = [ints(self._shapes[0].tokens) for _ in range(3)]  # tokens, slots, positions
        self._chunks = ints(self._rows[-1], 4)
        self._accepted = ints(self._rows[-1], 1)  # of each row's drafts
        self._no_decodes = ints(1)
        model.reserve_rounds(self._shapes[0].tokens)
        self._caches: list[Tensor] = []

    def attach(self, caches: list[Tensor], draft_pools: list[Tensor]) -> None:
        self._caches = caches
        if self._drafter:
            self._drafter.attach(draft_pools)

    def capture_graphs(self) -> None:
        self._graphs.capture(self._shapes, partial(self._write, Step(), Round(0, [])), self._draft_and_verify)
        if self._has_state_to_keep:
            self._keeping_graphs.capture(self._shapes, self._verify_padding, self._keep)
            return
        # In a pipeline, only the last stage has a drafter. The capture above replays each round there,
        # and would hang in its collectives unless the other stages replay it too.
        for shape in self._shapes:
            self._verify_padding(shape)

    def warm_up_steps(self, context_length: int) -> list[Step]:
        """A round of each shape on the scratch page, the largest first."""
        sizes = [(shape.chunks, shape.tokens // shape.chunks - 1) for shape in self._shapes]
        rounds = [Round(width, [min(width, context_length - 1)] * rows) for rows, width in sizes]
        return [replace(Step.of_scratch_decodes(len(each.counts)), round=each) for each in rounds]

    def run(self, step: Step, wanted: Round, launched: LaunchedStep, padded: bool) -> None:
        if wanted.catch_up and self._model.stage.is_last:
            self._catch_up(wanted.catch_up)
        is_exact = step.agreed is not None and step.agreed.is_exact
        rows = step.agreed.rows if step.agreed and not is_exact else len(wanted.counts)
        rows = round_up(self._rows, rows) if padded else rows
        shape = _shape(rows, wanted.width)
        self._write(step, wanted, shape)
        (self._graphs.replay if self._graphs and not is_exact else self._draft_and_verify)(shape)
        if step.is_idle:
            return
        tokens, slots, positions = self._views(shape)
        counts, offsets = self._requests[:rows, :1], self._offsets[: wanted.width + 1]
        stage, accepted = self._model.stage, None
        if stage.is_last:
            launched.samples, accepted = self._sampler.sample(
                self._hidden[: shape.tokens],
                (slots.view(-1), positions.view(-1) + 1),
                step.decode_slots,
                self._inputs.sampled[:rows],
                launched.wait,
                Drafts(tokens[:, 1:], offsets[1:] <= counts, wanted.counts),
            )
        if accepted is None:
            accepted = torch.zeros_like(counts, dtype=torch.int64)
        self._inputs.end_step(rejected=(counts - accepted)[:, 0])
        if self._has_state_to_keep:
            self._accepted[:rows] = stage.from_last(accepted) if self._model.spec.recurrent else accepted
            (self._keeping_graphs.replay if self._keeping_graphs else self._keep)(shape)

    @property
    def _has_state_to_keep(self) -> bool:
        return bool(self._model.spec.recurrent or self._drafter)

    def _verify_padding(self, shape: Shape) -> None:
        self._write(Step(), Round(0, []), shape)
        self._graphs.replay(shape)

    def _keep(self, shape: Shape) -> None:
        """A round's second CUDA graph. It advances recurrent state and the drafter over accepted tokens."""
        rows, (_, slots, positions) = shape.chunks, self._views(shape)
        accepted, offsets = self._accepted[:rows], self._offsets[: slots.shape[1]]
        if self._model.spec.recurrent:
            self._chunks[:rows, 1:2] = torch.minimum(accepted, self._requests[:rows, :1]) + 1
            kept = replace(self._as_batch(slots, positions, self._chunks[:rows]), repeats_round=True)
            self._model.accept(kept, self._caches)
        if self._drafter:
            final = slots.masked_fill(offsets > accepted, self._padding_slot)
            self._drafter.keep(self._as_batch(final, positions, self._requests[:rows]))

    def _catch_up(self, chunks: list[StepChunk]) -> None:
        """Run the draft model on the tokens that it skipped, in as few forward passes as possible."""
        assert self._drafter
        passes, room = list[Step](), 0
        for chunk in chunks:
            while chunk.tokens:
                if not room:
                    passes.append(Step())
                    room = self._sizes.max_tokens
                tokens, rest = chunk.tokens[:room], chunk.tokens[room:]
                passes[-1].chunks.append(chunk._replace(tokens=tokens))
                chunk, room = chunk._replace(position=chunk.position + room, tokens=rest), room - len(tokens)
        for step in passes:
            shape = Shape(sum(len(chunk.tokens) for chunk in step.chunks), 0, len(step.chunks))
            placed, _ = self._inputs.write(step, shape)
            self._drafter.follow(self._inputs.token_ids(shape), self._inputs.batch(shape, placed))

    def _write(self, step: Step, wanted: Round, shape: Shape) -> None:
        rows = shape.chunks
        self._inputs.write(step, Shape(rows, rows, 0))
        requests = np.zeros((rows, self._requests.shape[1]), np.int32)
        requests[:, 0] = wanted.counts + [-1] * (rows - len(wanted.counts))
        for row, position, tokens in wanted.ngrams:
            requests[row, 1:] = position, *tokens
        self._requests[:rows] = upload(requests, self._requests.device)

    def _draft_and_verify(self, shape: Shape) -> None:
        """A round's CUDA graph. It leaves the hidden states in `_hidden`, and their inputs in `_verified`."""
        rows, length = shape.chunks, shape.tokens // shape.chunks
        decodes = Shape(rows, rows, 0)
        known, batch = self._inputs.token_ids(decodes), self._inputs.batch(decodes, None)
        tokens, slots, positions = self._views(shape)
        counts, offsets = self._requests[:rows, 0], self._offsets[:length]
        unused = offsets > counts[:, None]
        slots.copy_(batch.slots[:, None]).masked_fill_(unused, self._padding_slot)
        torch.add(batch.positions[:, None], offsets, out=positions).masked_fill_(unused, 0)
        if self._drafter:
            by_place = zip(positions.t().contiguous()[:-1], slots.t().contiguous(), strict=False)
            chain = [replace(batch, positions=at, slots=of) for at, of in by_place]
            drafts = self._drafter.draft(known, chain, partial(self._choose, chain))
            torch.stack([known, *drafts], 1, out=tokens)
        else:
            start, ngrams = self._requests[:rows, 1:2], self._requests[:rows, 2:]
            index = (positions[:, 1:] - start).clamp_(0, ngrams.shape[1] - 1)
            torch.cat([known[:, None], ngrams.gather(1, index.long())], 1, out=tokens)
        self._model.stage.from_last(tokens)
        chunks = self._chunks[:rows]
        torch.stack([self._offsets[:rows] * length, counts + 1, batch.slots, batch.positions], 1, out=chunks)
        verified = replace(self._as_batch(slots, positions, chunks), is_tentative=True)
        self._model.forward(tokens.view(-1), self._hidden[: shape.tokens], verified, self._caches)
        if self._drafter:
            self._drafter.follow(tokens.view(-1), verified)

    def _views(self, shape: Shape) -> list[Tensor]:
        return [flat[: shape.tokens].view(shape.chunks, -1) for flat in self._verified]

    def _as_batch(self, slots: Tensor, positions: Tensor, chunks: Tensor) -> Batch:
        return replace(
            self._inputs.batch(Shape(0, 0, 0), None),
            positions=positions.view(-1),
            slots=slots.view(-1),
            num_decodes=self._no_decodes,
            chunks=chunks,
            max_chunk_length=slots.shape[1],
        )

    def _choose(self, chain: list[Batch], index: int, logits: Tensor) -> Tensor:
        return self._sampler.draw(logits, chain[index].slots, chain[index].positions + 1)[0]
