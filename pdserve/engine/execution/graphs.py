"""CUDA graphs for the steps that are too short to hide their own launch time."""

import bisect
from collections.abc import Callable, Sequence

import torch

from pdserve.engine.execution.inputs import Shape
from pdserve.engine.step import GroupShape
from pdserve.kernels.interface import KernelLimits

GRAPH_CHUNKS, FULL_GRAPH_CHUNKS = 32, 128
MIXED_TOKENS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
LAUNCH_WORK = 2e11  # an H100 does this many multiplications while Python launches one layer's kernels
FULL_GRAPH_CONTEXT = 4096  # beyond it, attention hides the launches, and may be faster outside a graph
FULL_GRAPH_PADDING = 128
SAMPLING_GRAPH_ROWS = 16  # a larger step hides the launches of sampling, and its logits would take memory


def row_buckets(max_sequences: int) -> list[int]:
    """The batch sizes that decodes, and sampled rows, are padded to."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_sequences, 32)]
    return [size for size in sizes if size < max_sequences] + [max_sequences]


def mixed_sizes(max_tokens: int) -> list[int]:
    """The token counts that short steps with chunks are padded to."""
    return [size for size in MIXED_TOKENS if size <= max_tokens]


def full_sizes(limits: KernelLimits, layer_parameters: int) -> list[int]:
    """The token counts of steps that use their whole budget, if the model is small enough."""
    if limits.max_tokens * layer_parameters > LAUNCH_WORK or limits.prefill_attention == "cudnn":
        return []
    sizes = range(limits.max_tokens, limits.max_tokens - limits.max_sequences - 1, -FULL_GRAPH_PADDING)
    return sorted(size for size in sizes if size > MIXED_TOKENS[-1])


def is_launch_bound(active_layer_parameters: int) -> bool:
    """Whether Python takes longer to launch a step just too large for a graph than the GPU to run it."""
    return (MIXED_TOKENS[-1] + FULL_GRAPH_PADDING) * active_layer_parameters < LAUNCH_WORK


def round_up(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


class GraphShapes:
    """The padded shapes of the steps that run as graphs."""

    def __init__(self, max_tokens: int, max_sequences: int, full: Sequence[int] = ()) -> None:
        """Steps with chunks of up to `max_tokens` have graphs, and so do those of the sizes in `full`."""
        self._max_sequences = max_sequences
        self._decode_sizes = row_buckets(max_sequences)
        self._mixed_sizes = [*mixed_sizes(max_tokens), *full]

    @property
    def all(self) -> list[Shape]:
        """Largest first, so that the others fit into the memory that it leaves."""
        shapes = [Shape(size, size, 0) for size in self._decode_sizes]
        shapes += map(self._mixed, self._mixed_sizes)
        return sorted(shapes, key=lambda shape: -shape.tokens)

    @property
    def with_sampling(self) -> list[Shape]:
        """Those whose logits and sampling have a graph too."""
        return [shape for shape in self.all if not shape.chunks and shape.tokens <= SAMPLING_GRAPH_ROWS]

    def fit(self, exact: Shape, context: int = 0) -> Shape | None:
        """The smallest graph that fits a step whose longest chunk ends at `context`."""
        if not exact.chunks:
            size = round_up(self._decode_sizes, exact.tokens)
            return Shape(size, size, 0)
        if exact.tokens > max(self._mixed_sizes, default=0):
            return None
        shape = self._mixed(round_up(self._mixed_sizes, exact.tokens))
        pays = shape.tokens - exact.tokens < FULL_GRAPH_PADDING and context <= FULL_GRAPH_CONTEXT
        return shape if exact.chunks <= shape.chunks and (shape.tokens in MIXED_TOKENS or pays) else None

    def fit_group(self, agreed: GroupShape) -> Shape | None:
        """With expert dispatch: the shape that all attention sets pad to, if they do."""
        return None if agreed.is_exact else self.fit(Shape(agreed.rows, agreed.rows, 0))

    def _mixed(self, tokens: int) -> Shape:
        chunks = GRAPH_CHUNKS if tokens in MIXED_TOKENS else FULL_GRAPH_CHUNKS
        return Shape(tokens, min(tokens, self._max_sequences), chunks)


class CudaGraphs:
    def __init__(self) -> None:
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    def __bool__(self) -> bool:
        return bool(self._graphs)

    def __contains__(self, shape: Shape) -> bool:
        return shape in self._graphs

    def capture(
        self, shapes: list[Shape], load_padding: Callable[[Shape], object], forward: Callable[[Shape], None]
    ) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for shape in shapes:
                load_padding(shape)
                forward(shape)  # compiles what this shape needs, which a capture must not
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                forward(shape)
                graph.capture_end()
                self._graphs[shape] = graph
        stream.synchronize()

    def replay(self, shape: Shape) -> None:
        self._graphs[shape].replay()
