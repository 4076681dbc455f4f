"""A checkpoint's calibrated scales for an fp8 KV cache.

The attention kernels store k and v unscaled. Dividing them by their scales beforehand, and multiplying q and
the output by the same, gives the same attention. Each scale is rounded up to a power of two, which makes
those steps exact and costs fp8 no precision.
"""

import math

import torch
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.interface import Attention, Norm
from pdserve.models.loading.weights import Loader

# Within an attention block: ModelOpt's name, compressed-tensors', and an older one for k and v together.
NAMES = ("{0}_proj.{0}_scale", "{0}_scale", "kv_scale")
SMALLEST, LARGEST = 2.0**-8, 2.0**8  # beyond these, the scaled q and k could leave float16's range


def _read(loader: Loader, block: str, letter: str) -> float:
    name = next(filter(loader.source.has, (f"{block}.{each.format(letter)}" for each in NAMES)), None)
    if not name:
        return 1.0
    stored = loader.source.read(name, None).float().flatten()
    if loader.replicated.in_checksum:
        loader.checksum.add(name, stored.to(loader.device))
    scale = float(stored.max())  # there may be one for each head
    if not 0 < scale < math.inf:
        raise UsageError(f"the KV scale {name} is {scale}: leave out --kv-cache-dtype, or fix the checkpoint")
    return min(max(2.0 ** math.ceil(math.log2(scale)), SMALLEST), LARGEST)


class KVScales:
    def __init__(self, key: float, value: float, attention: Attention, dtype: torch.dtype) -> None:
        """Where the kernel normalises q or k, the norm's weight takes the scale, in `attention`."""
        self._value = value
        factors = [1 if attention.q_norm else key, 1 if attention.k_norm else 1 / key, 1 / value]
        widths = torch.tensor([attention.heads, attention.kv_heads, attention.kv_heads]) * attention.head_dim
        self._factors = torch.tensor(factors).repeat_interleave(widths).to(attention.cos_sin.device, dtype)
        if norm := attention.q_norm:
            attention.q_norm = Norm(norm.weight * key, norm.eps)
        if norm := attention.k_norm:
            attention.k_norm = Norm(norm.weight / key, norm.eps)

    @staticmethod
    def load(loader: Loader, block: str, attention: Attention) -> "KVScales | None":
        """None if the cache is not in fp8, or the checkpoint has no scales that would change anything."""
        if not loader.precision.fp8_kv:
            return None
        key, value = (_read(loader, block, letter) for letter in "kv")
        return None if key == value == 1 else KVScales(key, value, attention, loader.precision.dtype)

    def scale_inputs(self, qkv: Tensor) -> None:
        qkv *= self._factors

    def scale_output(self, attended: Tensor) -> None:
        attended *= self._value
