"""Images on the device. The leader alone has the vision tower, and sends its features to the other ranks.

So pixels never leave the leader, and only it imports Transformers. A step's features lie in fixed buffers,
so that a short step with images replays a CUDA graph like any other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from greenlet import getcurrent, greenlet
from PIL import Image
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.images.files import decode_image
from pdserve.common.images.prompt import PromptImage
from pdserve.engine.execution.inputs import upload
from pdserve.engine.execution.launched import LaunchedStep, Moment
from pdserve.engine.execution.tower_graphs import GRAPH_BYTES, TowerGraphs
from pdserve.engine.plan import EnginePlan
from pdserve.engine.scheduling.images import ImageLimits
from pdserve.engine.step import Encode, SlotImages, Step, StepChunk
from pdserve.engine.weights.live import LiveWeights
from pdserve.kernels.interface import Batch, Chunk, ImageRows
from pdserve.models.blocks import BuildContext
from pdserve.models.decoder import Decoder
from pdserve.models.group import Group
from pdserve.models.pipeline import Stage
from pdserve.models.vision.inputs import ImageInputs
from pdserve.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from pdserve.models.vision.towers import Pixels, Tower

# cuDNN would build a plan for each new size of image, which takes longer than the tower.
TOWER_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
IS_IMAGE, LOOKAHEAD, ROPE = 0, 1, slice(2, 5)  # the rows of a step's table


class _Encoder:
    """Runs the tower as a coroutine, which gives way between layers once it has run those it was allowed."""

    def __init__(self, tower: "Tower") -> None:
        self.features: dict[bytes, Tensor] = {}
        self.tower, self._allowed = tower, 0
        self._running: tuple[bytes, greenlet] | None = None
        self.graphs: TowerGraphs | None = None
        for layer in tower.layers:
            layer.register_forward_pre_hook(self._before_layer)

    def run(self, encode: Encode) -> None:
        digest, self._allowed = encode.image.digest, encode.layers
        if encode.pixels is not None:
            is_whole = encode.layers >= len(self.tower.layers)
            self._running = digest, greenlet(partial(self._encode, encode.pixels, is_whole))
        assert self._running and self._running[0] == digest
        with sdpa_kernel(TOWER_ATTENTION):
            result = self._running[1].switch()
        if self._running[1].dead:
            self.features[digest], self._running = result, None

    def drop(self, digest: bytes) -> None:
        self.features.pop(digest, None)
        if self._running and self._running[0] == digest:
            self._running[1].throw()
            self._running = None

    def _encode(self, pixels: "Pixels", is_whole: bool) -> Tensor:
        """A graph cannot pause between layers."""
        features = self.graphs.run(pixels) if self.graphs and is_whole else None
        return self.tower(pixels) if features is None else features

    def _before_layer(self, layer: object, arguments: object) -> None:
        if not self._allowed:
            getcurrent().parent.switch()
        self._allowed -= 1


def _rope_shift(images: tuple[PromptImage, ...]) -> int:
    return sum(max(image.rows, image.columns) - image.tokens for image in images)


class ImageRunner:
    """The runner's part. Every rank has one."""

    def __init__(
        self,
        vision: VisionSpec,
        decoder: Decoder,
        max_tokens: int,
        tower: "Tower | None",
        largest: "Pixels | None",
    ) -> None:
        assert decoder.images
        self._vision, self._group, self._stage = vision, decoder.group, decoder.stage
        self._rope_shifts, self._largest = decoder.images.rope_shifts, largest
        self._encoder = _Encoder(tower) if tower else None
        self._features = decoder.embedding.new_zeros(max_tokens, vision.depth, decoder.spec.hidden)
        self._table = self._rope_shifts.new_zeros(max_tokens, 5)
        self._lookahead = self._table.new_zeros(max_tokens)  # kernels need it contiguous
        self._slots: dict[int, tuple[PromptImage, ...]] = {}  # of sequences that have images
        self._has_rows = False  # the table is not all zeros

    def begin(self, step: Step, launched: LaunchedStep) -> None:
        device = self._features.device
        changed = [each for each in step.images if each.images or each.slot in self._slots]
        for slot, images in changed:
            self._slots.pop(slot, None)
            self._slots |= {slot: images} if images else {}
        if changed and self._vision.rope_sections:
            shifts = np.array([[slot, _rope_shift(images)] for slot, images in changed], np.int32)
            slots, values = upload(shifts.T.copy(), device)
            self._rope_shifts[slots] = values
        if not self._encoder:
            return
        for digest in step.image_drops:
            self._encoder.drop(digest)
        if step.encodes:
            start = Moment(device, is_timed=True)
            for encode in step.encodes:
                self._encoder.run(encode)
            launched.encoding = start, Moment(device, is_timed=True)

    def place(self, chunks: list[Chunk]) -> None:
        """Fill the buffers for a step's chunks."""
        chunks = [each for each in chunks if each.slot in self._slots]
        chunks = [each for each in chunks if each.position < self._slots[each.slot][-1].end]
        if self._has_rows:
            self._table.zero_()
            self._lookahead.zero_()
        self._has_rows = bool(chunks)
        if not chunks:
            return
        table = np.zeros((chunks[-1].offset + chunks[-1].length, 5), np.int32)
        for chunk in chunks:
            self._place_chunk(chunk, table[chunk.offset : chunk.offset + chunk.length])
        self._table[: len(table)] = upload(table, self._table.device)
        self._lookahead.copy_(self._table[:, LOOKAHEAD])
        if len(rows := np.flatnonzero(table[:, IS_IMAGE])):
            features = self._features[rows[0] : rows[-1] + 1]
            if self._stage.is_last:
                self._group.broadcast(features)
            self._stage.from_last(features)

    def with_rows(self, batch: Batch) -> Batch:
        """A graph with chunks always reads the buffers, and any other step only if it has images."""
        if not len(batch.chunks) or not (self._has_rows or batch.host_chunks is None):
            return batch
        count = len(batch.slots)
        table = self._table[:count]
        is_image = table[:, IS_IMAGE, None].bool()
        return replace(
            batch, images=ImageRows(is_image, self._features[:count], table[:, ROPE], self._lookahead[:count])
        )

    @contextmanager
    def at_largest(self) -> Iterator[None]:
        """While memory is measured: the largest image is under way, as it may be during any step."""
        image = PromptImage(b"", (0,), 1, 1, 1.0)
        if self._encoder:
            self._encoder.run(Encode(image, min(2, self._vision.layers), self._largest))
        yield
        if self._encoder:
            self._encoder.drop(image.digest)

    def use_graphs(self) -> None:
        if self._encoder and self._encoder.tower.can_be_captured:
            self._encoder.graphs = TowerGraphs(self._encoder.tower)

    def warm_up_steps(self) -> list[Step]:
        """A chunk with an image on the scratch page, after the tower has run once."""
        image, encodes = PromptImage(b"", (0,), 1, 1, 1.0), []
        if self._encoder:
            pixels = self._encoder.tower.prepare(Image.new("RGB", (256, 256)))
            encodes, self._largest = [Encode(image, self._vision.layers, pixels)], None
        chunk = StepChunk(0, 0, [0, 0], False, 1, [])
        return [
            Step(images=[SlotImages(0, (image,))], encodes=encodes, chunks=[chunk]),
            Step(images=[SlotImages(0, ())], image_drops=[image.digest], chunks=[chunk]),
        ]

    def _place_chunk(self, chunk: Chunk, table: np.ndarray) -> None:
        """A row's rope offsets are relative to its slot's shift, which counts all of its images."""
        first, last = chunk.position, chunk.position + chunk.length
        for image in self._slots[chunk.slot]:
            if image.end <= first:
                continue
            table[: image.end - first, ROPE] -= _rope_shift((image,))
            for number, run in enumerate(image.runs):
                start, stop = max(run, first), min(run + image.run_length, last)
                if start >= stop:
                    continue
                rows, index = table[start - first : stop - first], np.arange(start - run, stop - run)
                rows[:, IS_IMAGE], rows[:, LOOKAHEAD] = 1, image.run_length - 1 - index
                places = np.stack([0 * index, index // image.columns, index % image.columns], 1)
                rows[:, ROPE] += places - index[:, None]
                if self._encoder:
                    features = self._encoder.features[image.digest][number * image.run_length + start - run :]
                    self._features[chunk.offset + start - first :][: stop - start] = features[: stop - start]


class EngineImages:
    """An engine's door to images."""

    def __init__(
        self, vision: VisionSpec, config: ModelConfig, plan: EnginePlan, group: Group, stage: Stage
    ) -> None:
        self.vision, self._plan, self._stage = vision, plan, stage
        is_indivisible = plan.limits.has_lookahead
        if is_indivisible and plan.chunk_tokens < vision.most_tokens:
            raise UsageError(
                f"this model computes an image's {vision.most_tokens} tokens in one step: raise "
                "--chunked-prefill-size to that, or add --language-model-only"
            )
        largest = min(vision.most_tokens, plan.files.card.context_length)
        self.limits = ImageLimits(vision.layers, max(config.image_cache_tokens, largest), is_indivisible)
        self.cache_bytes, self._tower = 0, None
        if stage.is_last and group.shard.rank == 0:
            from pdserve.models.vision.towers import make_tower  # it takes seconds to import

            self._tower = make_tower(vision)
            token_bytes = vision.depth * plan.files.spec.hidden * plan.precision.dtype.itemsize
            self.cache_bytes = self.limits.cache_tokens * token_bytes
            self.cache_bytes += GRAPH_BYTES if self._tower.can_be_captured else 0

    def load(
        self, build: Callable[[ImageInputs], Decoder], context: BuildContext, weights: LiveWeights
    ) -> Decoder:
        """The tower's weights load with the language model's, so they share its checksum and its updates."""
        plan, tower, loader = self._plan, self._tower, context.loader
        inputs = ImageInputs(self.vision, context, plan.limits.max_sequences + 1)

        tensors: dict[str, Tensor] = {}

        def build_both() -> Decoder:
            decoder = build(inputs)
            tensors.update(loader.units.part(tower.read_weights, loader) if tower else {})
            return decoder

        decoder = weights.load(build_both, context, plan.files.weights, inputs, stage=self._stage)
        on_gpu, largest = loader.device.type == "cuda", None
        if tower:
            tower.use_weights(tensors, loader.device, plan.precision.dtype)
            largest = tower.prepare(Image.new("RGB", self.vision.rule.largest_size)) if on_gpu else None
        self.runner = ImageRunner(self.vision, decoder, plan.limits.max_tokens, tower, largest)
        return decoder

    def decode(self, image: PromptImage, data: bytes) -> "Pixels":
        """In this process, whose other threads it delays. Raises ValueError, as `decode_image` does."""
        assert self._tower
        pixels = self._tower.prepare(decode_image(data))
        _check_tokens(image, pixels.runs, pixels.run_length)
        return pixels

    def empty_pixels(self, image: PromptImage, shape: tuple[int, ...], runs: int, length: int) -> "Pixels":
        """For an image that another process has decoded. On any thread of the leader."""
        assert self._tower
        _check_tokens(image, runs, length)
        return self._tower.empty_pixels(shape, runs, length)


def _check_tokens(image: PromptImage, runs: int, run_length: int) -> None:
    if (runs, run_length) != (len(image.runs), image.run_length):
        raise ValueError(f"its header implies {image.tokens} tokens, but its pixels give {runs * run_length}")
