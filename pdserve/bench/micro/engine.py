"""The standard suite: offline batches through the scheduler and runner that serve requests."""

import itertools
import re
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pdserve.bench.heap import frozen_heap
from pdserve.common.adapters import with_adapter
from pdserve.common.errors import UsageError
from pdserve.common.request import Job, Pooling, Sampling
from pdserve.engine.batch import generate
from pdserve.engine.scheduling.sequence import Request, Sequence

if TYPE_CHECKING:
    from concurrent.futures import Future

    from pdserve.engine.engine import Engine
    from pdserve.engine.execution.launched import LaunchedStep

FORMAT_VERSION = 1


class BatchShape(NamedTuple):
    requests: int
    input: int
    output: int

    def __str__(self) -> str:
        return f"{self.requests}x{self.input}/{self.output}"

    @property
    def unit(self) -> str:
        """A row with one output token measures prefill."""
        return "input tok/s" if self.output == 1 else "output tok/s"

    @property
    def counted_tokens(self) -> int:
        """The tokens that `unit` counts."""
        return self.requests * (self.input if self.output == 1 else self.output)

    @classmethod
    def parse(cls, text: str) -> "BatchShape":
        match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)/([1-9]\d*)", text.replace(" ", ""))
        if not match:
            raise UsageError(f"--row {text} is not REQUESTSxINPUT/OUTPUT: write it like 256x1024/256")
        return cls(*map(int, match.groups()))


SUITE = (
    BatchShape(1, 128, 512),
    BatchShape(256, 256, 512),
    BatchShape(256, 1024, 256),
    BatchShape(64, 4096, 256),
    BatchShape(64, 4096, 1),
    BatchShape(4, 32768, 1),
)
# What --single-rank runs for DeepSeek-V3 unless sizes are given: the layouts that SGLang has published
# figures for. Each is the settings that it changes, and its row.
DEEPSEEK_RANKS = (
    (
        {"tp_size": 72, "attn_dp_size": 72, "ep_size": 72, "ep_num_redundant_experts": 32}
        | {"max_running_requests": 128, "chunked_prefill_size": 256, "moe_a2a_backend": "nixl"},
        BatchShape(128, 4096, 64),
    ),
    (
        {"tp_size": 32, "attn_dp_size": 32, "ep_size": 32, "ep_num_redundant_experts": 32}
        | {"max_running_requests": 8},
        BatchShape(8, 4096, 1),
    ),
)


@dataclass
class BatchResult:
    shape: str
    requests: int
    input: int
    output: int
    seconds: float
    output_tok_s: float
    input_tok_s: float
    steps: int
    preemptions: int
    host_ms_per_step: float  # planning, launching and applying; on a GPU the device hides it
    peer_tok_s: int | None  # of the run that the result's `peer` names
    network_bytes_per_step: int = 0  # with --single-rank: what the rank would have sent
    experts_touched: float | None = None  # by a layer in a step, on average, of those on the first rank
    ended_at: float | None = None  # in seconds since 1970, to match the row with readings of the card

    @property
    def headline(self) -> float:
        return self.input_tok_s if self.output == 1 else self.output_tok_s


class EngineBench:
    """Distinct random prompts, all submitted at once, end-of-sequence ignored, prefill included.

    With `receives_kv`, a row that has output runs as on a decode worker, with its prompts' KV already there.
    """

    def __init__(
        self, engine: "Engine", shape: str, peer: Mapping[BatchShape, int], receives_kv: bool = False
    ) -> None:
        self._receives_kv = receives_kv
        self._engine = engine
        self._shape = shape
        self._peer = peer
        self._random = np.random.default_rng(0)
        self._host_seconds: list[float] = []
        for owner, methods in ((engine.scheduler, ("admit", "plan", "apply")), (engine.runner, ("launch",))):
            for method in methods:
                setattr(owner, method, partial(self._timed, getattr(owner, method)))

    def check(self, row: BatchShape) -> None:
        if self._engine.card.embedding and row.output > 1:
            raise UsageError(f"an embedding model has one output: write {row} as {row._replace(output=1)}")
        if row.input + row.output > self._engine.longest_request:
            raise UsageError(
                f"the row {row} needs {row.input + row.output} tokens a request, but context and KV pool "
                f"allow {self._engine.longest_request}: choose other rows with --row, or add memory"
            )
        pool = self._engine.scheduler.cache.total_tokens
        if (
            self._receives_kv
            and row.output > 1
            and (needed := row.requests * (row.input + row.output)) > pool
        ):
            raise UsageError(
                f"the row {row} needs {needed} tokens of KV at once, but the pool has {pool}: give fewer "
                "requests with --row, or raise --mem-fraction-static"
            )

    def run(self, row: BatchShape, temperature: float = 0.0, top_p: float = 1.0) -> BatchResult:
        from pdserve.models.experts.stand_in import network_bytes

        engine, counters = self._engine, self._engine.scheduler.counters
        run = self._decode if self._receives_kv and row.output > 1 else self._generate
        if run == self._decode:
            self._fill_pools()
        warm_up = BatchShape(min(row.requests, 8), min(row.input, 2048), min(row.output, 8))
        run(self._jobs(warm_up, temperature, top_p))
        jobs = self._jobs(row, temperature, top_p)
        engine.scheduler.cache.flush()
        steps, preemptions, sent = counters.steps, counters.preemptions, network_bytes(engine.ranks)
        self._host_seconds.clear()
        tally = engine.runner.model.kernels.expert_tally.cpu().clone()
        with frozen_heap():
            start = time.perf_counter()
            generated = run(jobs)
            seconds, ended_at = time.perf_counter() - start, time.time()
        touched, layers = (engine.runner.model.kernels.expert_tally.cpu() - tally).tolist()
        return BatchResult(
            self._shape,
            *row,
            seconds=seconds,
            output_tok_s=generated / seconds,
            input_tok_s=row.requests * row.input / seconds,
            steps=counters.steps - steps,
            preemptions=counters.preemptions - preemptions,
            host_ms_per_step=1000 * sum(self._host_seconds) / (counters.steps - steps),
            peer_tok_s=self._peer.get(row),
            network_bytes_per_step=(network_bytes(engine.ranks) - sent) // (counters.steps - steps),
            experts_touched=touched / layers if layers else None,
            ended_at=ended_at,
        )

    def _generate(self, jobs: list[Job]) -> int:
        return sum(len(delta.tokens) for _, delta in generate(self._engine, jobs))

    def _decode(self, jobs: list[Job]) -> int:
        """Each request's first token comes with its KV, and is not counted."""
        engine, scheduler, generated = self._engine, self._engine.scheduler, 0
        launched: deque[Future[LaunchedStep]] = deque()
        for job in jobs:
            scheduler.add(Sequence(Request(len(job.prompt), job.sampling), job.prompt), len(job.prompt))
        while not scheduler.idle:
            for seq in scheduler.admit():
                if seq.incoming:
                    scheduler.receive(seq, seq.tokens[:1], None)
            if len(launched) < engine.depth and (step := scheduler.plan()):
                launched.append(engine.submit(step))
            elif launched:
                advances = scheduler.apply(launched.popleft().result().result())
                generated += sum(len(advance.tokens) for advance in advances)
        return generated

    def _fill_pools(self) -> None:
        """A GPU multiplies zeros with less power, and so at a higher clock, than real KV."""
        import torch

        with torch.inference_mode():
            for pool in self._engine.runner.pools:
                pool.copy_(torch.randn(pool.shape[1:], device=pool.device).to(pool.dtype))

    def _timed(self, method: Callable[..., object], *arguments: object) -> object:
        start = time.thread_time()
        outcome = method(*arguments)
        self._host_seconds.append(time.thread_time() - start)
        return outcome

    def _jobs(self, row: BatchShape, temperature: float, top_p: float) -> list[Job]:
        prompts = self._random.integers(self._engine.card.vocab_size, size=(row.requests, row.input)).tolist()
        embedding = self._engine.card.embedding
        pooling = Pooling(embedding.pooling) if embedding else None
        each = (
            Sampling(row.output, seed, temperature, top_p=top_p, pooling=pooling)
            for seed in range(row.requests)
        )
        adapters = itertools.cycle(
            (self._engine.adapters and self._engine.adapters.initial.values()) or [b""]
        )
        return [
            Job(str(index), prompt, with_adapter(sampling, next(adapters)))
            for index, (prompt, sampling) in enumerate(zip(prompts, each, strict=True))
        ]
