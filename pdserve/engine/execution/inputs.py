"""A step's inputs as one array of integers, so that they reach the device in one copy."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pdserve.engine.step import UNREAD, Step
from pdserve.kernels.interface import Batch, Chunk, StateTables

Ints = npt.NDArray[np.int32]
ALIGN = 4  # integers; Triton compiles a kernel anew for pointers that are not 16-byte aligned


@dataclass(frozen=True)
class Shape:
    """The sizes of a step's tensors: exact, or padded to those of a CUDA graph."""

    tokens: int
    decodes: int
    chunks: int


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """A host array on the device, without waiting for the work already queued there."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _aligned(count: int) -> int:
    return -(-count // ALIGN) * ALIGN


class StepInputs:
    """One fixed buffer: the last step's samples, this step's sampled rows, then fields sized by `Shape`.

    A token is named by its index in this buffer. So one that the previous step has sampled, and that
    the host has not yet read, is fetched like any other.
    """

    def __init__(
        self,
        max_tokens: int,
        max_sequences: int,
        max_chunks: int,
        page_tables: Tensor,
        states: StateTables | None,
    ) -> None:
        self._rows = _aligned(max_sequences)
        self._padding_slot = max_sequences
        self._page_table, *self._window_tables = page_tables.unbind()
        self._states = states
        size = self._offset(Shape(max_tokens, 0, 0), 4) + 4 * max_chunks
        self._buffer = torch.zeros(size, dtype=torch.int32, device=page_tables.device)
        self._row_of_slot = np.zeros(max_sequences, np.int32)  # in the last step's samples
        self._row_numbers = np.arange(max_sequences, dtype=np.int32)
        self._padding = lru_cache(8)(self._only_padding)
        self.sampling_views = cache(self._sampling_views)
        self._rejected = page_tables.new_zeros(max_sequences + 1)  # drafts, by that row; the last stays 0
        self._follows_round = False
        self.sampled, self.sample_rows, self.sample_slots, self.sample_positions = (
            self._buffer[: 4 * self._rows].view(4, -1).unbind()
        )

    def write(self, step: Step, shape: Shape) -> tuple[list[Chunk], list[int]]:
        """Send a step to the device. Returns its chunks, and the slots that sample, in order."""
        # A small model's step takes under a millisecond, so each call into NumPy or torch counts here.
        host = self._padding(shape).copy()
        tokens, sources, positions, slots = self._fields(host, shape)
        count = offset = len(step.decode_slots)
        host[4 * self._rows] = count
        tokens[:count], positions[:count] = step.decode_tokens, step.decode_positions
        slots[:count] = step.decode_slots
        chunks, last_rows = [], []
        for chunk in step.chunks:
            end = offset + len(chunk.tokens)
            tokens[offset:end], slots[offset:end] = chunk.tokens, chunk.slot
            positions[offset:end] = np.arange(chunk.position, chunk.position + len(chunk.tokens))
            chunks.append(Chunk(offset, len(chunk.tokens), chunk.slot, chunk.position))
            last_rows += [end - 1] if chunk.samples else []
            offset = end
        np.copyto(sources[:count], self._row_of_slot[slots[:count]], where=tokens[:count] == UNREAD)

        rows = self._row_numbers[:count]
        if chunks:
            host[self._offset(shape, 4) :][: 4 * len(chunks)] = np.ravel(chunks)
            rows = np.append(rows, np.array(last_rows, np.int32))
        sample = host[self._rows : 4 * self._rows].reshape(3, -1)[:, : len(rows)]
        sample[0], sample[1], sample[2] = rows, slots[rows], positions[rows] + 1
        self._row_of_slot[sample[1]] = self._row_numbers[: len(rows)]
        fresh = torch.from_numpy(host[self._rows :])
        self._buffer[self._rows : len(host)].copy_(
            fresh.pin_memory() if self._buffer.is_cuda else fresh, True
        )
        if self._follows_round and shape.decodes:
            self._rewind(shape)
        return chunks, sample[1].tolist()

    def end_step(self, rejected: Tensor | None = None) -> None:
        """After a round, give the number of rejected drafts in each row."""
        self._follows_round = rejected is not None
        if rejected is not None:
            self._rejected[: len(rejected)] = rejected

    def token_ids(self, shape: Shape) -> Tensor:
        return self._buffer.index_select(0, self._view(shape, 1))

    def batch(self, shape: Shape, chunks: list[Chunk] | None) -> Batch:
        return Batch(
            positions=self._view(shape, 2),
            slots=self._view(shape, 3),
            page_table=self._page_table,
            num_decodes=self._buffer[4 * self._rows :][:1],
            max_decodes=shape.decodes,
            chunks=self._buffer[self._offset(shape, 4) :][: 4 * shape.chunks].view(shape.chunks, 4),
            host_chunks=chunks,
            window_tables=self._window_tables,
            states=self._states,
        )

    def _rewind(self, shape: Shape) -> None:
        """The host planned this step as if every draft was accepted: move back by those that were not."""
        rows = self._view(shape, 1)[: shape.decodes].clamp(max=len(self._rejected) - 1)
        back = self._rejected.index_select(0, rows)
        self._view(shape, 2)[: shape.decodes].sub_(back)
        self.sample_positions[: shape.decodes].sub_(back)

    def _offset(self, shape: Shape, field: int) -> int:
        return 4 * self._rows + ALIGN + field * _aligned(shape.tokens)

    def _only_padding(self, shape: Shape) -> Ints:
        host = np.zeros(self._offset(shape, 4) + 4 * shape.chunks, np.int32)
        _, sources, _, slots = self._fields(host, shape)
        sources[:] = np.arange(shape.tokens) + self._offset(shape, 0)
        slots[:] = host[2 * self._rows : 3 * self._rows] = self._padding_slot
        return host

    def _sampling_views(self, count: int) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """The slots and positions of so many sampled rows, and where their tokens go."""
        return (self.sample_slots[:count], self.sample_positions[:count]), self.sampled[:count]

    def _fields(self, host: Ints, shape: Shape) -> Ints:
        return host[self._offset(shape, 0) : self._offset(shape, 4)].reshape(4, -1)[:, : shape.tokens]

    def _view(self, shape: Shape, field: int) -> Tensor:
        return self._buffer[self._offset(shape, field) :][: shape.tokens]
