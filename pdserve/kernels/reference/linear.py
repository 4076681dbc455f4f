"""Normalisation and projections, in full precision or fp8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pdserve.kernels.interface import GatedNorm, Linear, Norm
from pdserve.kernels.reference.packed import project_packed
from pdserve.kernels.routing import Activation

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    if norm.weight.dtype == torch.float32:
        return (norm.weight * normed).to(x.dtype)
    return norm.weight * normed.to(x.dtype)


def gated_norm(x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    wide, factor = x.float(), F.silu(gate.float())
    groups = (wide * factor if norm.gate_first else wide).unflatten(1, (-1, norm.group))
    normed = F.rms_norm(groups, [norm.group], eps=norm.eps).flatten(1) * norm.weight
    return (normed if norm.gate_first else normed * factor).to(x.dtype)


def activate(gate: Tensor, activation: Activation) -> Tensor:
    return F.gelu(gate, approximate="tanh") if activation == "gelu" else F.silu(gate)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """fp8 values, and each row's float32 dequantisation scale."""
    wide = x.float()
    scale = wide.abs().amax(-1).clamp(min=1e-12) / FP8_MAX
    return (wide / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def project(x: Tensor, linear: Linear) -> Tensor:
    if linear.packing:
        return project_packed(x, linear)
    if linear.scale is None:
        return F.linear(x, linear.weight, linear.bias)
    values, scale = quantize_rows(x)
    out = F.linear(values.float(), linear.weight.float()) * scale[:, None] * linear.scale
    return (out if linear.bias is None else out + linear.bias).to(x.dtype)


def select_outputs(linear: Linear, rows: Tensor) -> Linear:
    """A projection with only these of the outputs, in this order."""
    return linear.rows(rows.flatten().to(linear.weight.device))


def stack(*parts: Linear) -> Linear:
    """One projection whose outputs are those of `parts`, side by side."""
    return Linear.join(parts)
