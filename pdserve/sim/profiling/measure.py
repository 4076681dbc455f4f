"""Times steps of chosen shapes on a real engine's runner."""

import itertools
import platform
import random
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import msgspec
import torch

from pdserve import __version__
from pdserve.bench.results.progress import progress_bar
from pdserve.common.errors import UsageError
from pdserve.common.request import Sampling
from pdserve.engine.engine import Engine
from pdserve.engine.execution.graphs import MIXED_TOKENS, row_buckets
from pdserve.engine.execution.launched import LaunchedStep
from pdserve.engine.step import SlotStart, Step, StepChunk
from pdserve.sim.profile import ModelShape, Profile, TimedStep
from pdserve.sim.profiling.fit import fit_steps

TIMED_SECONDS = 0.06  # a step is repeated for about this long
MOST_REPEATS = 10
RANDOM_MIXES = 90
SHORTEST_CONTEXT = 64


class Profiler:
    """Overwrites the engine's KV pool, so it runs before the engine has served anything."""

    def __init__(self, engine: Engine) -> None:
        config = engine.scheduler.config
        if len(config.cache.windows) > 1 or config.cache.state_pages:
            raise UsageError(
                "the simulator cannot model recurrent layers, or a mix of sliding-window and full attention: "
                "measure this model with `pdserve bench serve`"
            )
        if engine.runner.model.spec.indexer:  # its cost is not linear in the context
            raise UsageError(
                "the simulator cannot model sparse attention: measure this model with `pdserve bench serve`"
            )
        self._engine = engine
        self._rng = random.Random(0)
        self._slots, self._page_size = config.max_running, config.cache.page_size
        self._pool_tokens = engine.scheduler.cache.total_tokens
        self._longest = engine.longest_request - 1
        self._chunk = min(config.chunk_tokens, self._longest)
        if min(self._chunk, self._longest // 2) < SHORTEST_CONTEXT:
            raise UsageError(
                f"a profile needs chunks of {SHORTEST_CONTEXT} tokens and requests of twice that: raise "
                "--chunked-prefill-size, --context-length or --max-total-tokens"
            )
        in_graphs = bool(config.graph_sizes)
        self._graph_sizes = [size for size in MIXED_TOKENS if in_graphs and size <= self._chunk]

    def run(self, worker_flags: list[str]) -> Profile:
        engine = self._engine
        for pages in engine.pool.split(64):  # zeros draw less power than real KV, and so run faster
            pages.copy_(torch.randn(pages.shape, device=engine.device))
        samples = []
        with progress_bar() as bar:
            shapes = list(filter(self._fits, self._shapes()))
            task = bar.add_task("steps", total=len(shapes))
            for shape in shapes:
                seconds = engine.call(self._time, shape)  # the thread that was warmed up
                samples.append(msgspec.structs.replace(shape, ms=round(seconds * 1000, 4)))
                bar.advance(task)
        on_gpu, model = engine.device.type == "cuda", engine.runner.model
        spec = model.spec
        return Profile(
            model=engine.card.model_path,
            device=torch.cuda.get_device_name(engine.device) if on_gpu else f"{platform.machine()} CPU",
            software=f"pdserve {__version__}, torch {torch.__version__}",
            worker_flags=worker_flags,
            context_length=engine.card.context_length,
            pool_tokens=self._pool_tokens,
            kv_bytes_per_token=engine.layout.page_bytes // self._page_size,
            shape=ModelShape(
                spec.layers,
                spec.heads,
                spec.kv_heads,
                model.embedding[0].nbytes,
                engine.weight_bytes,
                spec.window,
                spec.experts is not None,
            ),
            steps=fit_steps(samples, max(self._graph_sizes, default=0)),
            samples=samples,
        )

    def _max_context(self, rows: int) -> int:
        """The longest context that this many decodes can each have."""
        return min(self._longest, self._pool_tokens * 7 // 8 // rows - self._page_size)

    def _shapes(self) -> Iterator[TimedStep]:
        for rows in row_buckets(self._slots):
            longest = min(self._max_context(rows), 16384)
            for context in sorted({longest // 16, longest // 4, longest}):
                yield TimedStep(rows, rows * context, [])
        doublings = [size for power in range(4, 18) if (size := 2**power) < self._chunk] + [self._chunk]
        graphed = max(self._graph_sizes, default=0)
        eager = {size for full in doublings for size in (full * 3 // 4, full) if size > graphed}
        just_over = {graphed + 16} if 0 < graphed <= self._chunk - 16 else set()
        for length in sorted({*self._graph_sizes, *eager, *just_over}):
            yield TimedStep(0, 0, [(length, 0)])
        for length in doublings:
            deepest = min(self._longest - length, 49152)
            for position in {deepest // 12, deepest // 3, deepest} - {0}:
                yield TimedStep(0, 0, [(length, position)])
            if length <= graphed <= self._chunk - length:  # the same chunk, in a step too large for a graph
                yield TimedStep(0, 0, [(length, deepest), (graphed, 0)])
        for _ in range(RANDOM_MIXES):
            yield self._mix()

    def _log_uniform(self, low: int, high: int) -> int:
        return round(low * (max(low, high) / low) ** self._rng.random())

    def _mix(self) -> TimedStep:
        """Decodes beside the end of one prompt and the starts of others, as the scheduler plans them."""
        rng = self._rng
        count = min(rng.choice((1, 2, 2, 3, 6)), self._slots)
        rows = min(
            rng.choice((0, self._log_uniform(1, 64), rng.randint(1, self._slots))), self._slots - count
        )
        rows = rows or (1 if count == 1 else 0)
        context = self._log_uniform(SHORTEST_CONTEXT, min(self._max_context(rows), 16384)) if rows else 0
        budget = self._log_uniform(min(192, self._chunk // 2), self._chunk)
        cuts = [0, *sorted(rng.sample(range(2, budget - 1, 2), count - 1)), budget]
        lengths = [end - start for start, end in itertools.pairwise(cuts)]
        position = min(self._log_uniform(SHORTEST_CONTEXT, 32768), self._longest - lengths[0])
        return TimedStep(rows, rows * context, [(lengths[0], position), *((each, 0) for each in lengths[1:])])

    @staticmethod
    def _ends(shape: TimedStep) -> list[int]:
        decodes = [shape.context // shape.decodes + 1] * shape.decodes if shape.decodes else []
        return decodes + [length + position for length, position in shape.chunks]

    def _fits(self, shape: TimedStep) -> bool:
        ends = self._ends(shape)
        pages = sum(-(-end // self._page_size) for end in ends)
        return (
            shape.context >= 0 and len(ends) <= self._slots and pages * self._page_size <= self._pool_tokens
        )

    def _step(self, shape: TimedStep) -> Step:
        """Each sequence gets pages of its own, so that no cache hides the reading of them."""
        step, pages, vocabulary = Step(), itertools.count(1), range(self._engine.card.vocab_size)
        for slot, end in enumerate(self._ends(shape)):
            step.starts.append(SlotStart(slot, Sampling(1), [0], 1))
            step.page_updates += [
                (0, slot, index, next(pages)) for index in range(-(-end // self._page_size))
            ]
            if slot < shape.decodes:
                step.decode_slots.append(slot)
                step.decode_positions.append(end - 1)
                step.decode_tokens.append(self._rng.choice(vocabulary))
            else:
                length, position = shape.chunks[slot - shape.decodes]
                step.chunks.append(
                    StepChunk(slot, position, self._rng.choices(vocabulary, k=length), True, 1, [])
                )
        return step

    def _time(self, shape: TimedStep) -> float:
        """Seconds a step, with the host running ahead as it does while serving."""
        runner, first = self._engine.runner, self._step(shape)
        start = time.perf_counter()
        runner.launch(first).result()
        repeats = min(MOST_REPEATS, max(1, round(TIMED_SECONDS / (time.perf_counter() - start))))
        step = replace(first, starts=[], page_updates=[])
        launched: deque[LaunchedStep] = deque()
        start = time.perf_counter()
        for _ in range(repeats):
            launched.append(runner.launch(step))
            if len(launched) >= self._engine.depth:
                launched.popleft().result()
        while launched:
            launched.popleft().result()
        return (time.perf_counter() - start) / repeats
