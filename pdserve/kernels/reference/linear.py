"""Normalisation and projections, in full precision or fp8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.kernels.interface import Linear, Norm

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    if norm.weight.dtype == torch.float32:
        return (norm.weight * normed).to(x.dtype)
    return norm.weight * normed.to(x.dtype)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """fp8 values, and each row's float32 dequantisation scale."""
    wide = x.float()
    scale = wide.abs().amax(-1).clamp(min=1e-12) / FP8_MAX
    return (wide / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def project(x: Tensor, linear: Linear) -> Tensor:
    if linear.scale is None:
        return F.linear(x, linear.weight, linear.bias)
    values, scale = quantize_rows(x)
    out = F.linear(values.float(), linear.weight.float()) * scale[:, None] * linear.scale
    return (out if linear.bias is None else out + linear.bias).to(x.dtype)


def stack(*parts: Linear) -> Linear:
    """One projection whose outputs are those of `parts`, side by side."""
    biases = [part.bias for part in parts if part.bias is not None]
    scales = [part.scale for part in parts if part.scale is not None]
    return Linear(
        torch.cat([part.weight for part in parts]),
        torch.cat(biases) if biases else None,
        torch.cat(scales) if scales else None,
    )
