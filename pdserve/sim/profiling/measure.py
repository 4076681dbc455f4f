"""Times steps of chosen shapes on a real engine's runner."""

import bisect
import itertools
import platform
import random
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import msgspec
import torch

from pdserve import __version__
from pdserve.bench.results.progress import progress_bar
from pdserve.cache.group import CacheGroup
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.request import Sampling
from pdserve.engine.engine import Engine, EngineSettings
from pdserve.engine.execution.graphs import MIXED_TOKENS, row_buckets
from pdserve.engine.execution.launched import LaunchedStep
from pdserve.engine.step import SlotStart, StateUpdate, Step, StepChunk
from pdserve.sim.config import Parallel
from pdserve.sim.estimate.model import PlannedModel
from pdserve.sim.profile import Profile, TimedStep
from pdserve.sim.profiling.fit import fit_steps

TIMED_SECONDS = 0.06  # a step is repeated for about this long
MOST_REPEATS = 10
RANDOM_MIXES = 90
SHORTEST_CONTEXT = 64


def measure_profile(model: ModelConfig, config: EngineConfig, worker_flags: list[str]) -> Profile:
    parallel = Parallel(**{name: getattr(config, name) for name in vars(Parallel())})
    parallel = replace(parallel, attn_dp_size=config.topology.attn_dp)
    if config.topology.ranks > 1 and not config.single_rank:
        raise UsageError(
            "a profile is measured on one GPU: add --single-rank to time one rank of this layout"
        )
    if config.dispatch_flag and not parallel.dispatches:
        raise UsageError(f"the planner has no layout with {config.dispatch_flag} alone: add --attn-dp-size")
    if config.moe_a2a_backend == "nixl":  # or a plan for NCCL would take its times for its own
        raise UsageError("a profile is measured with NCCL's copies: leave --moe-a2a-backend nixl out")
    engine = Engine(EngineSettings(model, config))
    loaded = engine.runner.model
    has_fp8_kv, value_bytes = model.kv_cache_dtype != "auto", loaded.embedding.element_size()
    served = PlannedModel(loaded.spec, model.quantization, has_fp8_kv, value_bytes)
    return Profiler(engine).run(served, parallel, worker_flags)


class Profiler:
    """Overwrites the engine's KV pool, so it runs before the engine has served anything."""

    def __init__(self, engine: Engine) -> None:
        config = engine.scheduler.config
        self._engine = engine
        self._rng = random.Random(0)
        self._slots, self._page_size = config.max_running, config.cache.page_size
        self._cache = config.cache
        self._groups = [CacheGroup(0, self._page_size, window) for window in config.cache.windows]
        self._longest = engine.longest_request - 1
        self._chunk = min(config.chunk_tokens, self._longest)
        if min(self._chunk, self._longest // 2) < SHORTEST_CONTEXT:
            raise UsageError(
                f"a profile needs chunks of {SHORTEST_CONTEXT} tokens and requests of twice that: raise "
                "--chunked-prefill-size, --context-length or --max-total-tokens"
            )
        in_graphs = bool(config.graph_sizes)
        self._graph_sizes = [size for size in MIXED_TOKENS if in_graphs and size <= self._chunk]

    def run(self, model: PlannedModel, parallel: Parallel, worker_flags: list[str]) -> Profile:
        engine, samples = self._engine, self.time_steps(self._shapes())
        on_gpu = engine.device.type == "cuda"
        return Profile(
            model=engine.card.model_path,
            device=torch.cuda.get_device_name(engine.device) if on_gpu else f"{platform.machine()} CPU",
            software=f"pdserve {__version__}, torch {torch.__version__}",
            worker_flags=worker_flags,
            context_length=engine.card.context_length,
            pool_tokens=engine.scheduler.cache.total_tokens,
            kv_bytes_per_token=model.kv_bytes_per_token,
            shape=model.shape,
            parallel=parallel,
            cache=model.cache(parallel, self._page_size, self._cache.total_pages),
            steps=fit_steps(samples, max(self._graph_sizes, default=0), model.attention_bound),
            samples=samples,
        )

    def time_steps(self, shapes: Iterable[TimedStep]) -> list[TimedStep]:
        """Those that the pool has no room for are left out."""
        engine, samples = self._engine, []
        for pages in engine.pool.split(64):  # zeros draw less power than real KV, and so run faster
            pages.copy_(torch.randn(pages.shape, device=engine.device))
        with progress_bar() as bar:
            shapes = list(filter(self._fits, shapes))
            task = bar.add_task("steps", total=len(shapes))
            for shape in shapes[:1]:  # whatever is timed first comes out too slow
                engine.call(self._time, shape)
            for shape in shapes:
                seconds = engine.call(self._time, shape)  # the thread that was warmed up
                samples.append(msgspec.structs.replace(shape, ms=round(seconds * 1000, 4)))
                bar.advance(task)
        return samples

    def max_context(self, rows: int) -> int:
        """The longest context that this many decodes can each have, or -1 if they do not fit at all."""
        room = self._cache.total_pages * 7 // 8 // rows
        return bisect.bisect_right(range(self._longest + 1), room, key=lambda at: self._pages(at, at + 1)) - 1

    def _shapes(self) -> Iterator[TimedStep]:
        for rows in row_buckets(self._slots):
            longest = min(self.max_context(rows), 16384)
            for context in sorted({longest // 16, longest // 4, longest}) if longest > 0 else ():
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
        context = self._log_uniform(SHORTEST_CONTEXT, min(self.max_context(rows), 16384)) if rows else 0
        budget = self._log_uniform(min(192, self._chunk // 2), self._chunk)
        cuts = [0, *sorted(rng.sample(range(2, budget - 1, 2), count - 1)), budget]
        lengths = [end - start for start, end in itertools.pairwise(cuts)]
        position = min(self._log_uniform(SHORTEST_CONTEXT, 32768), self._longest - lengths[0])
        return TimedStep(rows, rows * context, [(lengths[0], position), *((each, 0) for each in lengths[1:])])

    @staticmethod
    def _spans(shape: TimedStep) -> list[tuple[int, int]]:
        """Where each sequence's tokens in this step start and end."""
        context = shape.context // max(1, shape.decodes)
        return [(context, context + 1)] * shape.decodes + [(at, at + length) for length, at in shape.chunks]

    def _indices(self, start: int, end: int) -> list[range]:
        """By cache group, the pages that such a sequence touches."""
        return [range(group.needed(start).start, group.needed(end).stop) for group in self._groups]

    def _pages(self, start: int, end: int) -> int:
        return sum(map(len, self._indices(start, end))) + self._cache.state_pages

    def _fits(self, shape: TimedStep) -> bool:
        spans = self._spans(shape)
        pages = sum(itertools.starmap(self._pages, spans))
        return shape.context >= 0 and len(spans) <= self._slots and pages <= self._cache.total_pages

    def _step(self, shape: TimedStep) -> Step:
        """Each sequence gets pages of its own, so that no cache hides the reading of them."""
        step, pages, vocabulary = Step(), itertools.count(1), range(self._engine.card.vocab_size)
        # State takes the last pages, since what it leaves there may read as NaN when taken for KV.
        last_pages = itertools.count(self._cache.total_pages, -1)
        for slot, (start, end) in enumerate(self._spans(shape)):
            step.starts.append(SlotStart(slot, Sampling(1), [0], 1))
            for group, indices in enumerate(self._indices(start, end)):
                step.page_updates += [(group, slot, index, next(pages)) for index in indices]
            if state := list(itertools.islice(last_pages, self._cache.state_pages)):
                step.state_updates.append(StateUpdate(slot, 0, state))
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
        step = replace(first, starts=[], page_updates=[], state_updates=[])
        launched: deque[LaunchedStep] = deque()
        start = time.perf_counter()
        for _ in range(repeats):
            launched.append(runner.launch(step))
            if len(launched) >= self._engine.depth:
                launched.popleft().result()
        while launched:
            launched.popleft().result()
        return (time.perf_counter() - start) / repeats
