"""Executes steps on the device. On a GPU, `launch` only queues work, so the host runs a step ahead."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdserve.common.memory import SCRATCH_PAGE
from pdserve.common.request import Logprob, Sampling
from pdserve.engine.execution.graphs import FULL_GRAPH_CHUNKS, Graphs, full_sizes, round_up, row_buckets
from pdserve.engine.execution.inputs import Shape, StepInputs, upload
from pdserve.engine.execution.layer_progress import LayerProgress
from pdserve.engine.sampling.logits_processors import Adjuster
from pdserve.engine.sampling.logprobs import SCORE_ROWS, score
from pdserve.engine.sampling.masks import TokenMasks
from pdserve.engine.step import SlotStart, Step, StepChunk, StepResult
from pdserve.kernels.interface import Chunk, KernelLimits, SamplingTable
from pdserve.models.decoder import Decoder, Passed

LOWEST_TEMPERATURE = 1e-5  # below this, sampling is greedy

LogprobReader = Callable[[], list[Logprob]]


@dataclass
class LaunchedStep:
    """A step whose results are on their way to the host. Any thread may wait for it."""

    host_tokens: Tensor | None = None
    nonfinite: list[tuple[list[int], Tensor]] = field(default_factory=list)  # slots, and a flag for each
    done: torch.cuda.Event | None = None
    logprobs: tuple[list[int], LogprobReader] | None = None
    prompt_logprobs: dict[int, list[LogprobReader]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    amendments: list[Callable[[StepResult], None]] = field(default_factory=list)  # called once it is done

    def tokens(self) -> list[int]:
        if self.done:
            self.done.synchronize()
        return [] if self.host_tokens is None else self.host_tokens.tolist()

    def result(self) -> StepResult:
        result = StepResult(self.tokens(), errors=self.errors)
        for slots, flags in self.nonfinite:
            result.nonfinite.update(slots[row] for row in np.flatnonzero(flags.numpy()))
        if self.logprobs:
            slots, read = self.logprobs
            result.logprobs = dict(zip(slots, read(), strict=True))
        for slot, readers in self.prompt_logprobs.items():
            result.prompt_logprobs[slot] = [logprob for read in readers for logprob in read()]
        for amend in self.amendments:
            amend(result)
        return result


def _check_chunks(chunks: list[Chunk], sums: Tensor, result: StepResult) -> None:
    """`sums` has the sum of the last hidden state of each token in `chunks`."""
    starts = [chunk.offset - chunks[0].offset for chunk in chunks]
    finite = np.logical_and.reduceat(np.isfinite(sums.numpy()), starts)
    result.nonfinite.update(chunks[index].slot for index in np.flatnonzero(~finite))


class Runner:
    def __init__(self, model: Decoder, limits: KernelLimits, page_size: int, masks: TokenMasks) -> None:
        self.model = model
        self.on_launch: Callable[[Step], None] | None = None  # passes each step to the other ranks
        self._limits = limits
        self._device = device = model.embedding.device
        self.progress = LayerProgress(model.spec.layers, device)
        slots = limits.max_sequences + 1  # the last is for padding
        pages = -(-limits.context_length // page_size)
        self._page_table = torch.full((slots, pages), SCRATCH_PAGE, dtype=torch.int32, device=device)
        chunks = max(limits.max_sequences, FULL_GRAPH_CHUNKS)
        self._inputs = StepInputs(limits.max_tokens, limits.max_sequences, chunks, self._page_table)
        self._hidden = model.embedding.new_zeros(limits.max_tokens, model.spec.hidden)
        kinds = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64)
        self._table = SamplingTable(*(torch.zeros(slots, dtype=kind, device=device) for kind in kinds))
        self._adjuster = Adjuster(limits.max_sequences, model.spec.vocab_size, device, masks)
        self._alternatives: dict[int, int] = {}  # for the slots that want logprobs
        layer_parameters = model.spec.layer_parameters // (model.spec.layers * model.group.shard.size)
        self._graphs = Graphs(limits.max_tokens, limits.max_sequences, full_sizes(limits, layer_parameters))
        self.largest_graph = self._graphs.shapes[0].tokens
        # On a GPU, padding the sampled rows keeps to matmul shapes that start-up has seen.
        self._row_buckets = row_buckets(limits.max_sequences) if device.type == "cuda" else None
        self.pools: list[Tensor] = []  # every tensor that is indexed by page, the model's KV first
        self._caches: list[Tensor] = []

    def attach(self, *pools: Tensor) -> None:
        """Use these pools, each in the shape of a `KVLayout`."""
        self.pools, self._caches = list(pools), list(pools[0].unbind(1))

    @torch.inference_mode()
    def launch(self, step: Step) -> LaunchedStep:
        with self.progress.marking(step.layer_groups) as passed:
            if self.on_launch:
                self.on_launch(step)
            self._update_tables(step)
            launched = self._execute(step, passed)
        if self._device.type == "cuda":
            launched.done = torch.cuda.Event()
            launched.done.record(torch.cuda.current_stream(self._device))
        return launched

    def _execute(self, step: Step, passed: Passed | None) -> LaunchedStep:
        decodes = len(step.decode_slots)
        exact = Shape(decodes + sum(len(chunk.tokens) for chunk in step.chunks), decodes, len(step.chunks))
        padded = self._graphs.fit(exact, max((c.position + len(c.tokens) for c in step.chunks), default=0))
        chunks, slots = self._write(step, padded or exact)
        if padded:
            self._graphs.replay(padded)
        else:
            self._forward(exact, chunks, passed)
        launched = LaunchedStep()
        if slots:
            self._sample(launched, slots, rows_lead=not chunks)
        if chunks and self.model.group.leads:
            # Most prompt tokens get no logits, but a NaN at any of them would spoil the KV that is cached.
            sums = self._hidden[decodes : exact.tokens].sum(1, dtype=torch.float32)
            launched.amendments.append(partial(_check_chunks, chunks, sums.to("cpu", non_blocking=True)))
        for chunk, placed in zip(step.chunks, chunks, strict=True):
            if chunk.score_targets:
                launched.prompt_logprobs[chunk.slot] = self._score_prompt(chunk, placed.offset)
        return launched

    @torch.inference_mode()
    def run_largest_step(self) -> None:
        """The step that needs the most memory, on the scratch page. Only before any request has run."""
        limits = self._limits
        self.model.warm_up(self._caches[0])
        costly = Sampling(
            1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, logit_bias=((0, 1),), logprobs=1
        )
        step = Step(starts=[SlotStart(slot, costly, [0], 1) for slot in range(limits.max_sequences)])
        budget, slot = limits.max_tokens - limits.max_sequences, 0
        while budget > 1 and slot < limits.max_sequences:
            length = min(budget, limits.context_length)
            step.chunks.append(StepChunk(slot, 0, [0] * length, True, 1, [0] * min(SCORE_ROWS, length - 1)))
            budget, slot = budget - length, slot + 1
        step.decode_slots = list(range(slot, limits.max_sequences))
        step.decode_positions = step.decode_tokens = [0] * len(step.decode_slots)
        self.launch(step).result()
        self._start([SlotStart(slot, Sampling(1), [0], 1) for slot in range(limits.max_sequences)])

    @torch.inference_mode()
    def warm_up(self, capture_graphs: bool) -> None:
        """Run every shape that could otherwise compile while serving."""

        def load_padding(shape: Shape) -> None:
            self._inputs.write(Step(), shape)

        if capture_graphs:
            self._graphs.capture(load_padding, self._forward)
        for count in self._row_buckets or []:
            self.launch(Step([], [], [], [*range(count)], [0] * count, [0] * count)).result()

    def _write(self, step: Step, shape: Shape) -> tuple[list[Chunk], list[int]]:
        return self._inputs.write(step, shape)

    def _forward(self, shape: Shape, chunks: list[Chunk] | None = None, passed: Passed | None = None) -> None:
        tokens, batch = self._inputs.token_ids(shape), self._inputs.batch(shape, chunks)
        self.model.forward(tokens, self._hidden[: shape.tokens], batch, self._caches, passed)

    def _update_tables(self, step: Step) -> None:
        if step.starts:
            self._start(step.starts)
        if step.page_updates:
            slots, indices, pages = upload(np.array(step.page_updates, np.int32).T.copy(), self._device)
            self._page_table[slots, indices] = pages
        for source, target in step.page_copies:
            for pool in self.pools:
                pool[target] = pool[source]

    def _start(self, starts: list[SlotStart]) -> None:
        integers, reals, vocab_size = [], [], self.model.spec.vocab_size
        for start in starts:
            wish = start.sampling
            integers.append((start.slot, wish.top_k if wish.top_k < vocab_size else 0, wish.seed))
            reals.append(
                (wish.temperature * (wish.temperature >= LOWEST_TEMPERATURE), wish.top_p, wish.min_p)
            )
            self._adjuster.start(start)
            self._alternatives.pop(start.slot, None)
            if wish.logprobs is not None or wish.score_prompt_from:
                self._alternatives[start.slot] = wish.logprobs or 0
        slots, top_k, seed = upload(np.array(integers, np.int64).T.copy(), self._device)
        table = self._table
        table.top_k[slots], table.seed[slots] = top_k.int(), seed
        table.temperature[slots], table.top_p[slots], table.min_p[slots] = upload(
            np.array(reals).clip(max=1e30).astype(np.float32).T.copy(), self._device
        )

    def _sample(self, launched: LaunchedStep, slots: list[int], rows_lead: bool) -> None:
        inputs = self._inputs
        count = round_up(self._row_buckets, len(slots)) if self._row_buckets else len(slots)
        hidden = (
            self._hidden[:count] if rows_lead else self._hidden.index_select(0, inputs.sample_rows[:count])
        )
        logits = self.model.logits(hidden)
        if not self.model.group.leads:  # one rank samples, so the ranks can never disagree
            return self.model.group.broadcast(inputs.sampled[:count])
        adjusted, launched.errors = self._adjuster.adjust(logits, slots)
        drawn = self.model.kernels.sample(
            adjusted, inputs.sample_slots[:count], inputs.sample_positions[:count], self._table
        )
        tokens = drawn[0]
        self.model.group.broadcast(inputs.sampled[:count].copy_(tokens))
        launched.host_tokens, nonfinite = drawn.to("cpu", non_blocking=True)[:, : len(slots)]
        launched.nonfinite.append((slots, nonfinite))
        self._adjuster.record(tokens, slots, launched.tokens)
        if self._alternatives and (rows := [r for r, slot in enumerate(slots) if slot in self._alternatives]):
            index, scored = upload(np.array(rows), self._device), [slots[row] for row in rows]
            launched.logprobs = (
                scored,
                score(logits[index], tokens[index], [self._alternatives[s] for s in scored]),
            )

    def _score_prompt(self, chunk: StepChunk, offset: int) -> list[LogprobReader]:
        first_row = offset + chunk.score_from - 1 - chunk.position
        targets = upload(np.array(chunk.score_targets), self._device)
        hidden = self._hidden[first_row : first_row + len(targets)]
        return [
            score(self.model.logits(rows), wanted, [self._alternatives.get(chunk.slot, 0)] * len(wanted))
            for rows, wanted in zip(hidden.split(SCORE_ROWS), targets.split(SCORE_ROWS), strict=True)
        ]
