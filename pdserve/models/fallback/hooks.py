"""Our entries in Transformers' attention and mask interfaces."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "pdserve"

# (module, query, key, value, mask, **options): the first three tensors are [1, head, token, dim], and the
# result is [1, token, head, dim].
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class MaskRule:
    """What a layer is given in place of a mask, so that none is ever built for a flat batch."""

    allows: Callable[..., Tensor]  # (batch, head, query position, key position)


def route_attention(model: Any, attend: Attend) -> None:
    """Make the model's layers call `attend`."""
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    # Transformers' registry is global, and some models do not pass extra arguments down to their layers.
    for module in model.modules():
        module.pdserve_attend = attend
    model.set_attn_implementation(IMPLEMENTATION)


def run_flat(module: nn.Module, tokens: Tensor, positions: Tensor) -> Any:
    """Run tokens of any sequences as one row, with no cache of Transformers' own."""
    row = tokens[None].long()
    # Without a mask, Transformers would search the positions for the sequences' ends, and wait for the GPU.
    mask = torch.ones_like(row)
    return module(input_ids=row, position_ids=positions[None].long(), attention_mask=mask, use_cache=False)


def _attention(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return module.pdserve_attend(module, *arguments, **options), None


def _mask(mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    return MaskRule(mask_function)
