"""CUDA graphs of a vision tower, whose kernels Python launches more slowly than a GPU runs them.

A graph fits one size of image, and capturing it delays a step. So only sizes that come again get one.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from pdserve.models.vision.towers import Pixels, Tower

MOST_GRAPHS = 4
LARGEST_PIXELS = 3 << 19  # a larger image's attention hides the launches
GRAPH_BYTES = 512 << 20  # of the GPU's memory, for that many graphs of that size


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    values: Tensor
    features: Tensor
    constants: object  # the graph reads them, so they must not be freed


class TowerGraphs:
    def __init__(self, tower: "Tower") -> None:
        self._tower = tower
        self._seen: set[torch.Size] = set()
        self.captured: dict[torch.Size, _Captured] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def run(self, pixels: "Pixels") -> Tensor | None:
        """The image's features, if its size has a graph or now gets one."""
        size = pixels.values.shape
        if size not in self.captured:
            if len(self.captured) == MOST_GRAPHS or size[:-1].numel() > LARGEST_PIXELS:
                return None
            if size not in self._seen:
                self._seen.add(size)
                return None
            self.captured[size] = self._capture(pixels)
        captured = self.captured[size]
        captured.values.copy_(pixels.values, non_blocking=True)
        captured.graph.replay()
        return captured.features.clone()  # the graphs share their memory

    def _capture(self, pixels: "Pixels") -> _Captured:
        pixels = pixels._replace(values=torch.empty_like(pixels.values, device="cuda"))
        graph, constants = torch.cuda.CUDAGraph(), self._tower.constants(pixels.values)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            features = self._tower(pixels)
            graph.capture_end()
        return _Captured(graph, pixels.values, features, constants)
