"""Executes steps on the device. On a GPU, `launch` only queues work, so the host runs a step ahead."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdserve.common.request import Sampling
from pdserve.common.system.memory import SCRATCH_PAGE
from pdserve.engine.execution.adapters import AdapterPool
from pdserve.engine.execution.graphs import (
    FULL_GRAPH_CHUNKS,
    CudaGraphs,
    GraphShapes,
    full_sizes,
    is_launch_bound,
    round_up,
    row_buckets,
)
from pdserve.engine.execution.group_steps import GroupSteps
from pdserve.engine.execution.images import ImageRunner
from pdserve.engine.execution.inputs import Shape, StepInputs, upload
from pdserve.engine.execution.launched import LaunchedStep, Moment
from pdserve.engine.execution.layer_progress import LayerProgress
from pdserve.engine.execution.pooler import Pooler
from pdserve.engine.sampling.logprobs import SCORE_ROWS
from pdserve.engine.sampling.masks import TokenMasks
from pdserve.engine.sampling.sampler import Sampler, Samples
from pdserve.engine.scheduling.draft_policy import RoundSizes
from pdserve.engine.speculation.drafters import ModelDrafter
from pdserve.engine.speculation.verifier import Verifier
from pdserve.engine.step import SlotStart, StateUpdate, Step, StepChunk
from pdserve.kernels.interface import Chunk, KernelLimits, StateTables
from pdserve.models.interface import LanguageModel, LayerCallback


class Runner:
    def __init__(
        self,
        model: LanguageModel,
        limits: KernelLimits,
        page_size: int,
        state_pages: int,
        masks: TokenMasks,
        rounds: RoundSizes | None = None,
        drafter: ModelDrafter | None = None,
        group_steps: GroupSteps | None = None,
    ) -> None:
        """With `rounds`, steps may verify drafts: those of `drafter`, or else those that come with them."""
        self.model, self._limits, self._drafter = model, limits, drafter
        self._page_size, self.group_steps = page_size, group_steps
        self._device = device = model.embedding.device
        self.progress = LayerProgress(model.groups, model.spec.layers, device)
        slots = limits.max_sequences + 1  # the last is for padding
        pages = -(-limits.context_length // page_size)
        self._page_table = torch.full(
            (len(model.groups.windows), slots, pages), SCRATCH_PAGE, dtype=torch.int32, device=device
        )
        # For each slot: the pages of its live state, those of its next snapshot, and that one's position.
        self._state_pages = self._page_table.new_full((2, slots, state_pages), SCRATCH_PAGE)
        self._snapshot_at = self._page_table.new_zeros(slots)
        states = (
            StateTables(self._state_pages[0], self._state_pages[1], self._snapshot_at)
            if state_pages
            else None
        )
        chunks = max(limits.max_sequences, FULL_GRAPH_CHUNKS)
        self._inputs = StepInputs(limits.max_tokens, limits.max_sequences, chunks, self._page_table, states)
        self._hidden = model.embedding.new_zeros(limits.max_tokens, model.spec.hidden)
        self._sampler = Sampler(model, limits.max_sequences, masks, limits.is_deterministic)
        self.pooler = Pooler(model, limits.max_sequences)
        self._verifier = rounds and Verifier(
            model, self._inputs, self._hidden, self._sampler, rounds, drafter
        )
        spec, shares = model.spec, model.spec.layers * model.group.shard.size
        full = full_sizes(limits, spec.layer_parameters // shares)
        self._shapes = GraphShapes(limits.max_tokens, limits.max_sequences, full)
        self.is_launch_bound = not full and is_launch_bound(spec.active_parameters // shares)
        if group_steps:  # chunks are dispatched with exact sizes, which no graph can have
            self._shapes = GraphShapes(0, limits.max_sequences)
        self._graphs, self._sampling_graphs = CudaGraphs(), CudaGraphs()
        self._drawn: dict[Shape, Tensor] = {}  # where each sampling graph leaves its result
        self.largest_graph = self._shapes.all[0].tokens
        # On a GPU, padding the sampled rows keeps to matmul shapes that start-up has seen.
        self._row_buckets = row_buckets(limits.max_sequences) if device.type == "cuda" else None
        self._barrier = torch.zeros(1, device=device)
        self.pools: list[Tensor] = []  # every tensor that is indexed by page, the model's KV first
        self._caches: list[Tensor] = []  # the model's KV, by layer
        self.adapters: AdapterPool | None = None
        self.images: ImageRunner | None = None

    def attach(self, *pools: Tensor) -> None:
        """Use these pools: the model's, of [page, element], and any of a drafter, shaped as a `KVLayout`."""
        self.pools, self._caches = list(pools), self.model.caches(pools[0], self._page_size)
        if self._verifier:
            self._verifier.attach(self._caches, self.pools[1:])

    @torch.inference_mode()
    def launch(self, step: Step) -> LaunchedStep:
        launched = LaunchedStep()
        fitting = self.group_steps.fitting(step) if self.group_steps else nullcontext(step)
        with self.progress.marking(step.layer_groups) as on_layer, fitting as step:
            self._update_tables(step)
            if self.images:
                self.images.begin(step, launched)
            if self._verifier:  # the draft policy compares the times of rounds and of plain steps
                launched.start = Moment(self._device, is_timed=True)
            if self._verifier and step.round:
                self._verifier.run(step, step.round, launched, padded=bool(self._row_buckets))
            elif step.agreed or not step.is_idle:
                self._run(step, launched, on_layer)
        if self._drafter or (step.round and self.model.spec.recurrent):
            # A drafter's KV and a round's recurrent state are written after the step's last collective.
            # Without one more, the first rank could complete the step, and have pages copied, too early.
            self.model.group.all_reduce(self._barrier)
        if step.round and self.model.spec.recurrent:
            self.model.stage.group.all_reduce(self._barrier)
        launched.end = Moment(self._device, is_timed=bool(launched.start))
        return launched

    @torch.inference_mode()
    def run_largest_step(self) -> None:
        """The step that needs the most memory, on the scratch page. Only before any request has run."""
        limits, slots = self._limits, range(self._limits.max_sequences)
        costly = Sampling(
            1, temperature=1, top_k=2, top_p=0.5, presence_penalty=1, logit_bias=((0, 1),), logprobs=1
        )
        self.model.warm_up(self._caches)
        self._sampler.start([SlotStart(slot, costly, [0], 1) for slot in slots])
        if self._drafter:
            self._drafter.warm_up()
        if self._verifier:
            self.launch(self._verifier.warm_up_steps(limits.context_length)[0]).result()
        step, budget, slot = Step(), limits.max_tokens - limits.max_sequences, 0
        while budget > 1 and slot < limits.max_sequences:
            length = min(budget, limits.context_length)
            step.chunks.append(StepChunk(slot, 0, [0] * length, True, 1, [0] * min(SCORE_ROWS, length - 1)))
            budget, slot = budget - length, slot + 1
        step.decode_slots = list(slots[slot:])
        step.decode_positions = step.decode_tokens = [0] * len(step.decode_slots)
        with self.images.at_largest() if self.images else nullcontext():
            self.launch(step).result()
        # That step scored its prompts. One that does not has other kernels in its last layer.
        self.launch(Step(chunks=[StepChunk(0, 0, [0, 0], True, 1, [])])).result()
        if self.model.stage.is_last:
            self.pooler.warm_up(self._hidden)
        self._sampler.start([SlotStart(slot, Sampling(1), [0], 1) for slot in slots])

    @torch.inference_mode()
    def warm_up(self, capture_graphs: bool) -> None:
        """Run every shape that could otherwise compile while serving."""
        if capture_graphs:
            load_padding = partial(self._inputs.write, Step())
            self._graphs.capture(self._shapes.all, load_padding, self._forward)
            if self.model.stage.is_last and self.model.group.shard.size == 1:
                self._sampling_graphs.capture(self._shapes.with_sampling, load_padding, self._draw)
        steps = [Step.of_scratch_decodes(count) for count in self._row_buckets or []]
        if self.images and self._row_buckets:
            steps += self.images.warm_up_steps()
        if self.images and capture_graphs and not self._limits.is_deterministic:
            self.images.use_graphs()
        if self._verifier and capture_graphs:
            self._verifier.capture_graphs()
        if self._verifier and self._row_buckets:
            steps += self._verifier.warm_up_steps(self._limits.context_length)
        for step in steps:
            self.launch(step).result()
        if self.group_steps:
            self.group_steps.end_warm_up()

    def _run(self, step: Step, launched: LaunchedStep, on_layer: LayerCallback | None) -> None:
        decodes, inputs = len(step.decode_slots), self._inputs
        exact = Shape(decodes + sum(len(chunk.tokens) for chunk in step.chunks), decodes, len(step.chunks))
        context = max((chunk.position + len(chunk.tokens) for chunk in step.chunks), default=0)
        padded = self._shapes.fit(exact, context) if self._graphs else None
        if step.agreed:
            padded = self._shapes.fit_group(step.agreed)
        shape = padded or (Shape(1, 1, 0) if step.is_idle else exact)
        chunks, slots = inputs.write(step, shape)
        if self.images and chunks:
            self.images.place(chunks)
        if not step.is_idle:
            inputs.end_step()
        if padded and self._graphs:
            self._graphs.replay(padded)
        else:
            reads_all = self._drafter or any(chunk.needs_every_state for chunk in step.chunks)
            outputs = inputs.sample_rows[: len(slots)] if chunks and not reads_all else None
            self._forward(shape, chunks, on_layer, outputs)
        if not self.model.stage.is_last:
            return
        if slots:
            launched.samples = self._sample(shape, slots, launched)
        if chunks:
            # Most prompt tokens get no logits, but a NaN at any of them would spoil the KV that is cached.
            sums = self._hidden[decodes : exact.tokens].sum(1, dtype=torch.float32)
            launched.chunk_sums = chunks, sums.to("cpu", non_blocking=True)
            launched.pooled = self.pooler.run(step.chunks, chunks, self._hidden)
        for chunk, placed in zip(step.chunks, chunks, strict=True):
            if chunk.score_targets:
                hidden = self._hidden[placed.offset :]
                launched.prompt_logprobs[chunk.slot] = self._sampler.score_prompt(chunk, hidden)

    def _sample(self, shape: Shape, slots: list[int], launched: LaunchedStep) -> Samples:
        if shape in self._sampling_graphs and self._sampler.is_plain(slots):
            self._sampling_graphs.replay(shape)
            return Samples(slots, self._drawn[shape].to("cpu", non_blocking=True), 1, launched.wait, {})
        count = round_up(self._row_buckets, len(slots)) if self._row_buckets else len(slots)
        own = self._inputs.sample_rows
        hidden = self._hidden.index_select(0, own[:count]) if shape.chunks else self._hidden[:count]
        rows, out = self._inputs.sampling_views(count)
        return self._sampler.sample(hidden, rows, slots, out, launched.wait)[0]

    def _draw(self, shape: Shape) -> None:
        """What `Sampler.sample` does on the device for decodes with plain settings."""
        rows, out = self._inputs.sampling_views(shape.tokens)
        self._drawn[shape] = self._sampler.draw(self.model.logits(self._hidden[: shape.tokens]), *rows)
        out.copy_(self._drawn[shape][0])

    def _forward(
        self,
        shape: Shape,
        chunks: list[Chunk] | None = None,
        on_layer: LayerCallback | None = None,
        output_rows: Tensor | None = None,
    ) -> None:
        tokens, batch = self._inputs.token_ids(shape), self._inputs.batch(shape, chunks)
        batch.output_rows = output_rows
        own = self.images.with_rows(batch) if self.images else batch  # a drafter sees only the tokens
        self.model.forward(tokens, self._hidden[: shape.tokens], own, self._caches, on_layer)
        if self._drafter and (shape.chunks or self._drafter.follows_plain_steps):
            self._drafter.follow(tokens, batch)
            self._drafter.keep(batch)

    def _update_tables(self, step: Step) -> None:
        if step.starts:
            self._sampler.start(step.starts)
        if self.adapters and step.adapters:
            self.adapters.assign(step.adapters)
        if step.page_updates:
            groups, slots, indices, pages = upload(
                np.array(step.page_updates, np.int32).T.copy(), self._device
            )
            self._page_table[groups, slots, indices] = pages
        if step.state_updates:
            self._update_states(step.state_updates)
        if step.page_clears:
            cleared = upload(np.array(step.page_clears, np.int64), self._device)
            self.pools[0].view(torch.int32).index_fill_(0, cleared, 0)
        for source, target in step.page_copies:
            for pool in self.pools:
                pool[target] = pool[source]

    def _update_states(self, updates: list[StateUpdate]) -> None:
        rows = [[bool(each.snapshot_at), each.slot, *each.pages] for each in updates]
        table = upload(np.array(rows, np.int32), self._device)
        self._state_pages[table[:, 0], table[:, 1]] = table[:, 2:]
        # A slot may both start and get a snapshot in one step, and then the later update has to win.
        latest = {each.slot: each.snapshot_at for each in updates}
        slots, positions = upload(np.array([list(latest), list(latest.values())], np.int32), self._device)
        self._snapshot_at[slots] = positions
