"""A profile: how long a step takes, for one model on one card.

A step of decodes alone costs a base for its rows, plus a rate for each token of KV that it reads. A
step with prompt chunks costs a base for its tokens, plus each chunk's attention, plus its decodes.
With several ranks, it is the time of one rank, and leaves out the collectives.
"""

import bisect
import math
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from pdserve.bench.results.format import read_versioned
from pdserve.common.errors import UsageError
from pdserve.common.layout import PoolLayout, Windows, pool_tokens
from pdserve.sim.config import Parallel

PROFILE_VERSION = 1

Cost = Annotated[float, Meta(ge=0, le=1e9)]
Size = Annotated[int, Meta(ge=1)]


class Curve(Struct, frozen=True):
    """Linear between its points, constant before the first, and proportional beyond the last."""

    sizes: Annotated[list[Size], Meta(min_length=1)]
    values: list[Cost]

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.values) or self.sizes != sorted(set(self.sizes)):
            raise ValueError("a curve needs rising sizes, and a value for each")

    def at(self, size: float) -> float:
        index = bisect.bisect_left(self.sizes, size)
        if index == 0:
            return self.values[0]
        if index == len(self.sizes):
            return self.values[-1] * size / self.sizes[-1]
        share = (size - self.sizes[index - 1]) / (self.sizes[index] - self.sizes[index - 1])
        return self.values[index - 1] + share * (self.values[index] - self.values[index - 1])

    def padded(self, size: float) -> float:
        """The value for a size that a CUDA graph rounds up to the next point."""
        index = bisect.bisect_left(self.sizes, size)
        return self.values[index] if index < len(self.sizes) else self.at(size)


class TimedStep(Struct, array_like=True, frozen=True):
    """A step that was timed."""

    decodes: int
    context: int  # tokens of KV that the decodes read, in all
    chunks: list[tuple[int, int]]  # length and position
    ms: float = 0.0


class Bounded(Struct, frozen=True):
    """The share of attention's cost that stops growing at `keys`: a window, or a sparse selection."""

    keys: Size
    of_decodes: Cost
    of_chunks: Cost


class StepModel(Struct, frozen=True):
    graph_tokens: int  # steps up to this size run in CUDA graphs; 0 if none do
    decode_ms: Curve  # by rows
    decode_key_ns: Curve  # by rows: for each token of KV read
    mixed_ms: Curve  # by tokens, decodes included
    graph_key_ns: Curve  # by chunk length: for each key that the chunk attends to
    eager_key_ns: Curve
    mixed_key_ns: Cost  # for each token of KV that a mixed step's decodes read
    mixed_row_us: Cost
    mixed_chunk_us: Cost
    bounded: list[Bounded] = []
    launch_ms: Cost = 0.0  # the host's time to launch a step outside a graph, which no such step can beat

    def decode_cost(self, rows: int) -> tuple[float, float]:
        """Milliseconds for the rows, and for each token of their KV."""
        base = self.decode_ms.padded(rows) if self.graph_tokens else self.decode_ms.at(rows)
        return base, self.decode_key_ns.at(min(rows, self.decode_key_ns.sizes[-1])) * 1e-6

    def decode_keys(self, rows: float, context: float) -> float:
        """The tokens of KV that decodes pay for, with all taken to be of the mean length."""
        keys = context
        for each in self.bounded:
            keys -= each.of_decodes * max(0, context - rows * each.keys)
        return keys

    def decode_slope(self, rows: int, context: int) -> tuple[float, float]:
        """The share of a further token of KV that they pay for, and for how many steps that stays true."""
        slope, steps = 1.0, math.inf
        for each in self.bounded:
            if context >= rows * each.keys:
                slope -= each.of_decodes
            else:
                steps = min(steps, (rows * each.keys - context) // rows)
        return slope, steps

    def chunk_keys(self, length: float, position: float) -> float:
        """The mean number of keys that a chunk's tokens pay for."""
        keys = position + length / 2
        for each in self.bounded:
            first, last = max(0, position - each.keys), max(0, position + length - each.keys)
            keys -= each.of_chunks * (last**2 - first**2) / (2 * length)
        return keys

    def step_ms(self, decodes: float, context: float, chunks: Sequence[tuple[float, float]]) -> float:
        context = self.decode_keys(decodes, context)
        if not chunks:
            base, per_key = self.decode_cost(round(decodes))
            return base + per_key * context
        tokens = decodes + sum(length for length, _ in chunks)
        in_graph = tokens <= self.graph_tokens
        base = self.mixed_ms.padded(tokens) if in_graph else self.mixed_ms.at(tokens)
        key_ns = self.graph_key_ns if in_graph else self.eager_key_ns
        attention = sum(key_ns.at(length) * self.chunk_keys(length, position) for length, position in chunks)
        extras = self.mixed_row_us * decodes + self.mixed_chunk_us * len(chunks)
        on_gpu = base + (attention + self.mixed_key_ns * context) * 1e-6 + extras * 1e-3
        return on_gpu if in_graph else max(on_gpu, self.launch_ms)

    def errors(self, samples: Iterable[TimedStep]) -> list[float]:
        return [self.step_ms(each.decodes, each.context, each.chunks) / each.ms - 1 for each in samples]


class ModelShape(Struct, frozen=True):
    """What decides how a model divides over GPUs."""

    layers: Size
    heads: Size
    kv_heads: Size
    hidden_bytes: Size  # of one token
    weight_bytes: Size
    window: int | None = None  # of sliding-window attention
    has_experts: bool = False
    traits: list[str] = []  # such as "recurrent layers"


class CacheShape(Struct, frozen=True):
    """The KV pool of one attention set. Its pages have all heads and layers, however ranks divide them."""

    layout: PoolLayout
    windows: Windows
    pages: int
    rank_share: float = 1.0  # of a page, on each GPU
    resume_tokens: int = 0  # as in the cache manager's settings

    @property
    def page_size(self) -> int:
        return self.layout.groups[0].page_size

    @property
    def rank_page_bytes(self) -> int:
        return math.ceil(self.layout.page_bytes * self.rank_share)

    @property
    def tokens(self) -> int:
        return pool_tokens(self.windows, self.page_size, self.pages, self.layout.state_pages)


class Profile(Struct, frozen=True, kw_only=True):
    version: int = PROFILE_VERSION
    model: str
    device: str
    software: str
    worker_flags: list[str] = []  # those that change step times, such as --quantization
    context_length: Size
    pool_tokens: Size
    kv_bytes_per_token: Size
    shape: ModelShape | None = None
    parallel: Parallel = Parallel()
    cache: CacheShape | None = None  # without it, every layer keeps every token
    # What HTTP, the router and the worker's host side add to TTFT; 0 until calibrated.
    request_ms: Cost = 0.0
    prompt_token_us: Cost = 0.0
    steps: StepModel
    samples: list[TimedStep] = []


def load_profile(name: str) -> Profile:
    """A profile from a file, or one that comes with pdserve."""
    if Path(name).expanduser().is_file():
        return read_versioned(name, Profile, PROFILE_VERSION, "a profile from `bench profile`")
    folder = resources.files(__package__).joinpath("profiles")
    shipped = {entry.name.removesuffix(".json"): entry for entry in folder.iterdir()}
    if name not in shipped:
        raise UsageError(
            f"there is no profile {name}: give {', '.join(sorted(shipped))}, or a file from `bench profile`"
        )
    return msgspec.json.decode(shipped[name].read_bytes(), type=Profile)
