"""Transformers' vision towers, one small class for each family."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer
from transformers.vision_utils import (
    get_vision_interpolation_indices_and_weights,
    get_vision_position_ids,
)

from pdserve.common.errors import UsageError
from pdserve.models.loading.weights import Loader
from pdserve.models.vision.processors import make_processor
from pdserve.models.vision.spec import FAMILY_OF, VisionSpec


class Pixels(NamedTuple):
    """An image that is ready for the tower."""

    values: Tensor  # uint8, with the colour last
    runs: int  # of tokens
    run_length: int


class Tower(nn.Module, ABC):
    """Its children are named as in the checkpoint. `prepare` may run on any thread."""

    can_be_captured = False  # in a CUDA graph: `encode` reads nothing from the host but `constants`

    def __init__(self, vision: VisionSpec) -> None:
        super().__init__()
        self._processor = make_processor(vision.settings, vision.processor)
        self.config = self._processor.config
        with no_init_weights():
            self.layers = list(self.build())  # a plain list, so that they are not children twice
        self.requires_grad_(False).eval()

    @abstractmethod
    def build(self) -> nn.ModuleList:
        """Make the children. Returns the layers, between which encoding may pause."""

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """[tokens, depth, hidden], from the `values` of `Pixels` on the device, scaled."""

    def constants(self, values: Tensor) -> dict[str, Tensor]:
        """What `encode` needs for any image of this size."""
        return {}

    def read_weights(self, loader: Loader) -> dict[str, Tensor]:
        tensors = {}
        for name, own in self.state_dict().items():
            if not loader.is_dummy:
                tensors[name] = loader.tensor(_stored_name(name, loader.source.has), *own.shape)
            elif own.ndim:
                flat = own.flatten(1) if own.ndim > 1 else own
                tensors[name] = loader.tensor(f"tower.{name}", *flat.shape).view(own.shape)
        return tensors

    def use_weights(self, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        """The tensors are shared, so that an update in place reaches the tower."""
        self.load_state_dict(tensors, strict=False, assign=True)
        self.to(device)
        processor, self._dtype = self._processor.inner, dtype
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._scale = processor.rescale_factor if processor.do_rescale else 1.0
        self._mean, self._std = torch.tensor(mean, device=device), torch.tensor(std, device=device)

    def forward(self, pixels: Pixels) -> Tensor:
        values = pixels.values.to(self._mean.device, non_blocking=True)
        return self.encode(((values * self._scale - self._mean) / self._std).to(self._dtype))

    def prepare(self, image: Image) -> Pixels:
        values, runs, run_length = self._processor.prepare(image)
        pixels = self.empty_pixels(values.shape, runs, run_length)
        np.copyto(pixels.values.numpy(), values, casting="unsafe")
        return pixels

    def empty_pixels(self, shape: tuple[int, ...], runs: int, run_length: int) -> Pixels:
        """In memory from which a GPU can copy without making the host wait."""
        return Pixels(torch.empty(shape, dtype=torch.uint8, pin_memory=self._mean.is_cuda), runs, run_length)


def _stored_name(name: str, is_stored: Callable[[str], bool]) -> str:
    """Gemma 3's published checkpoints have an older form of the names."""
    older = name.replace("vision_tower.", "vision_tower.vision_model.")
    if found := next(filter(is_stored, (f"model.{name}", name, older, f"model.{older}")), None):
        return found
    raise UsageError(f"the checkpoint lacks model.{name}: fetch it again, or add --language-model-only")


def _upload(values: Tensor, like: Tensor) -> Tensor:
    """Without waiting for the work that the device has queued."""
    return values.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else values


class SmolVlmTower(Tower):
    """SmolVLM2 has the same layers under other names."""

    def build(self) -> nn.ModuleList:
        self.vision_model = Idefics3VisionTransformer(self.config.vision_config)
        self.connector = Idefics3Connector(self.config)
        return self.vision_model.encoder.layers

    def encode(self, values: Tensor) -> Tensor:
        hidden = self.vision_model(pixel_values=values.permute(0, 3, 1, 2)).last_hidden_state
        return self.connector(hidden).flatten(0, 1)[:, None]


class QwenTower(Tower):
    can_be_captured = True

    def build(self) -> nn.ModuleList:
        self.visual = transformers.AutoModel.from_config(self.config.vision_config)
        # Its convolution covers one whole patch, so it is a matmul. cuDNN would plan one for each new size.
        patches = self.visual.patch_embed
        patches.forward = lambda x: F.linear(x, patches.proj.weight.flatten(1), patches.proj.bias)
        self._places = lru_cache(8)(self._find_places)
        return self.visual.blocks

    def encode(self, values: Tensor) -> Tensor:
        tower = self.config.vision_config
        patch, merge, frames = tower.patch_size, tower.spatial_merge_size, tower.temporal_patch_size
        rows, columns = values.shape[0] // patch, values.shape[1] // patch
        # The processor's order: each token's patches together, and in a patch each colour's frames.
        squares = values.view(rows // merge, merge, patch, columns // merge, merge, patch, 3, 1)
        patches = squares.permute(0, 3, 1, 4, 6, 7, 2, 5).expand(-1, -1, -1, -1, -1, frames, -1, -1)
        out = self.visual(patches.reshape(rows * columns, -1), **self.constants(values))
        return torch.stack([out.pooler_output, *(out.get("deepstack_features") or ())], 1)

    def constants(self, values: Tensor) -> dict[str, Tensor]:
        return self._places(*(side // self.config.vision_config.patch_size for side in values.shape[:2]))

    def _find_places(self, rows: int, columns: int) -> dict[str, Tensor]:
        """The grid stays on the host, so that no layer waits for the device to tell it a size."""
        grid, visual = torch.tensor([[1, rows, columns]]), self.visual
        merge, mode = visual.spatial_merge_size, visual.interpolation_mode
        indices, weights = get_vision_interpolation_indices_and_weights(
            grid, visual.num_grid_per_side, mode, visual.interpolation_align_corners, merge
        )
        places = {"interp_indices": indices, "interp_weights": weights}
        places["position_ids"] = get_vision_position_ids(grid, merge)
        return {"grid_thw": grid} | {name: _upload(each, self._mean) for name, each in places.items()}


class Gemma3Tower(Tower):
    def build(self) -> nn.ModuleList:
        self.vision_tower = transformers.AutoModel.from_config(self.config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(self.config)  # type: ignore[arg-type]
        return self.vision_tower.encoder.layers

    def encode(self, values: Tensor) -> Tensor:
        hidden = self.vision_tower(pixel_values=values.permute(2, 0, 1)[None]).last_hidden_state
        return self.multi_modal_projector(hidden)[0, :, None]


class Gemma4Tower(Tower):
    def build(self) -> nn.ModuleList:
        self.vision_tower = transformers.AutoModel.from_config(self.config.vision_config)
        self.embed_vision = Gemma4MultimodalEmbedder(self.config.vision_config, self.config.text_config)
        return self.vision_tower.encoder.layers

    def encode(self, values: Tensor) -> Tensor:
        rows, columns = values.shape[:2]
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        out = self.vision_tower(values.view(1, rows * columns, -1), _upload(places, values)[None])
        return self.embed_vision(out.last_hidden_state)[:, None]


def make_tower(vision: VisionSpec) -> Tower:
    """With no weights yet."""
    towers = {"smolvlm": SmolVlmTower, "qwen": QwenTower, "gemma3": Gemma3Tower, "gemma4": Gemma4Tower}
    tower_class: Any = towers[FAMILY_OF[vision.settings["model_type"]]]
    return tower_class(vision)
