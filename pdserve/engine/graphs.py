"""CUDA graphs for the steps that are too short to hide their own launch time."""

import bisect
from collections.abc import Callable

import torch

from pdserve.engine.inputs import Shape

GRAPH_CHUNKS = 32
MIXED_TOKENS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


def row_buckets(max_sequences: int) -> list[int]:
    """The batch sizes that decodes, and sampled rows, are padded to."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_sequences, 32)]
    return [size for size in sizes if size < max_sequences] + [max_sequences]


def mixed_sizes(max_tokens: int) -> list[int]:
    """The token counts that short steps with chunks are padded to."""
    return [size for size in MIXED_TOKENS if size <= max_tokens]


def round_up(buckets: list[int], count: int) -> int:
    return buckets[bisect.bisect_left(buckets, count)]


class Graphs:
    def __init__(self, max_tokens: int, max_sequences: int) -> None:
        self._max_sequences = max_sequences
        self._decode_sizes = row_buckets(max_sequences)
        self._mixed_sizes = mixed_sizes(max_tokens)
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    @property
    def shapes(self) -> list[Shape]:
        """Largest first, so that the others fit into the memory that it leaves."""
        shapes = [Shape(size, size, 0) for size in self._decode_sizes] + [
            *map(self._mixed, self._mixed_sizes)
        ]
        return sorted(shapes, key=lambda shape: -shape.tokens)

    def fit(self, exact: Shape) -> Shape | None:
        """The smallest graph that holds a step."""
        if not self._graphs:
            return None
        if not exact.chunks:
            size = round_up(self._decode_sizes, exact.tokens)
            return Shape(size, size, 0)
        if exact.chunks > GRAPH_CHUNKS or exact.tokens > max(self._mixed_sizes, default=0):
            return None
        return self._mixed(round_up(self._mixed_sizes, exact.tokens))

    def capture(self, load_padding: Callable[[Shape], object], forward: Callable[[Shape], None]) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for shape in self.shapes:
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

    def _mixed(self, tokens: int) -> Shape:
        return Shape(tokens, min(tokens, self._max_sequences), GRAPH_CHUNKS)
