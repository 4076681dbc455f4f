"""Transformers' image processors, one small class for each family. They convert and resize on the host.

Scaling the values is left to the device, because doing it in NumPy takes longer than a GPU needs for the
whole tower.
"""

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL.Image import Image

from pdserve.models.vision.spec import FAMILY_OF

RAW = {"do_rescale": False, "do_normalize": False, "do_convert_rgb": True}


class Prepared(NamedTuple):
    values: np.ndarray  # from 0 to 255, with the colour last
    runs: int  # of tokens
    run_length: int


class Processor(ABC):
    class_name: str

    def __init__(self, model: dict[str, Any], settings: dict[str, Any]) -> None:
        self.config = transformers.CONFIG_MAPPING[model["model_type"]].from_dict(
            copy.deepcopy(model), attn_implementation="sdpa"
        )
        self.inner = getattr(transformers, self.class_name).from_dict(dict(settings))

    @abstractmethod
    def prepare(self, image: Image) -> Prepared:
        """It may run on any thread."""


class SmolVlmProcessor(Processor):
    class_name = "Idefics3ImageProcessorPil"

    def prepare(self, image: Image) -> Prepared:
        tiles = np.asarray(self.inner([[image]], do_pad=False, **RAW)["pixel_values"][0])
        patches = (tiles.shape[-1] // self.config.vision_config.patch_size) ** 2
        return Prepared(tiles.transpose(0, 2, 3, 1), len(tiles), patches // self.config.scale_factor**2)


class QwenProcessor(Processor):
    class_name = "Qwen2VLImageProcessorPil"

    def prepare(self, image: Image) -> Prepared:
        inner, square = self.inner, self.inner.patch_size * self.inner.merge_size
        if image.mode == "RGB" and not image.has_transparency_data and self._keeps_size(*image.size, square):
            values = np.asarray(image)  # the processor would only copy it, several times
        else:
            values = inner.process_image(image, do_convert_rgb=True)
            values = inner.resize(values, inner.size, inner.resample, square).transpose(1, 2, 0)
        return Prepared(values, 1, values.shape[0] * values.shape[1] // square**2)

    def _keeps_size(self, width: int, height: int, square: int) -> bool:
        least, most = self.inner.size["shortest_edge"], self.inner.size["longest_edge"]
        return width % square == height % square == 0 and least <= width * height <= most


class Gemma3Processor(Processor):
    class_name = "Gemma3ImageProcessorPil"

    def prepare(self, image: Image) -> Prepared:
        values = self.inner(image, **RAW)["pixel_values"][0]
        return Prepared(values.transpose(1, 2, 0), 1, self.config.mm_tokens_per_image)


class Gemma4Processor(Processor):
    class_name = "Gemma4ImageProcessorPil"

    def prepare(self, image: Image) -> Prepared:
        out = self.inner(image, **RAW)
        columns, rows = (out["image_position_ids"][0].max(0) + 1).tolist()
        patches = out["pixel_values"][0][: rows * columns]  # the rest is padding, for batches
        return Prepared(patches.reshape(rows, columns, -1, 3), 1, int(out["num_soft_tokens_per_image"][0]))


def make_processor(model: dict[str, Any], settings: dict[str, Any]) -> Processor:
    """From config.json and the image processor's settings."""
    processors: dict[str, type[Processor]] = {
        "smolvlm": SmolVlmProcessor,
        "qwen": QwenProcessor,
        "gemma3": Gemma3Processor,
        "gemma4": Gemma4Processor,
    }
    return processors[FAMILY_OF[model["model_type"]]](model, settings)
