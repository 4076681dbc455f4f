"""Tells another thread how far the device has come through the layers of a step."""

import queue
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from pdserve.common.layout import LayerGroups


class LayerProgress:
    def __init__(self, groups: LayerGroups, layers: int, device: torch.device) -> None:
        self._layers = layers
        self._first_group = [layer for layer, (group, _) in groups.places.items() if not group]
        self._on_gpu = device.type == "cuda"
        self._marks: queue.SimpleQueue[tuple[int, torch.cuda.Event | None] | None] = queue.SimpleQueue()

    @contextmanager
    def marking(self, groups: int) -> Iterator[Callable[[int], None] | None]:
        """Around a launch: what to call with the count of layers queued so far, if there are groups."""
        if groups == 1:
            yield None
            return
        groups = min(groups, self._layers)
        ends = {self._layers * group // groups for group in range(1, groups)}

        def mark(layers: int) -> None:
            if layers in ends:
                self._marks.put(
                    (layers, torch.cuda.current_stream().record_event() if self._on_gpu else None)
                )

        try:
            yield mark
        finally:
            self._marks.put(None)

    def follow(self, groups: int) -> Iterator[tuple[int, int]]:
        """Yields (layers done, total) of the first cache group as each part of a step but the last ends.

        Call it for every step, in order.
        """
        for layers, event in iter(self._marks.get, None) if groups > 1 else ():
            if event:
                event.synchronize()
            yield sum(layer < layers for layer in self._first_group), len(self._first_group)
