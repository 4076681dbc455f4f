"""Rotary position tables, with linear, proportional, Llama 3 and YaRN scaling."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _llama3(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept)


def _yarn(frequencies: Tensor, rope: dict[str, Any]) -> Tensor:
    def pair_that_turns(turns: float) -> float:
        wavelengths = rope["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return len(frequencies) * math.log(wavelengths) / math.log(rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    stretched = ((torch.arange(len(frequencies)) - low) / ((high - low) or 1e-3)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / rope["factor"], stretched)


def _yarn_gain(rope: dict[str, Any]) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def cos_sin_table(
    rope: dict[str, Any], head_dim: int, positions: int, rotary_dim: int | None = None
) -> Tensor:
    """[position, head_dim] float32. Angles are rounded to float32 as they were in training.

    Pairs beyond `rotary_dim` get an angle of zero. So with heads in `partial_rope_order`, the kernels
    that rotate a complete head also serve partial rope.
    """
    rotary_dim = head_dim if rotary_dim is None else rotary_dim
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
    gain = 1.0
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "proportional":  # a whole head's frequencies, of which only the highest turn
        frequencies = frequencies / rope["factor"]
        frequencies[int(rope["partial_rotary_factor"] * rotary_dim // 2) :] = 0
    elif rope["rope_type"] == "llama3":
        frequencies = _llama3(frequencies, rope)
    elif rope["rope_type"] == "yarn":
        frequencies, gain = _yarn(frequencies, rope), _yarn_gain(rope)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    unrotated = (0, (head_dim - rotary_dim) // 2)
    return torch.cat(
        [F.pad(angles.cos() * gain, unrotated, value=1), F.pad(angles.sin() * gain, unrotated)], -1
    )


def partial_rope_order(head_dim: int, rotary_dim: int) -> Tensor:
    """An order of a head's dimensions that puts each rotated pair half a head apart.

    Queries and keys are reordered alike, so their products do not change.
    """
    rotated, rest = torch.arange(rotary_dim).view(2, -1), torch.arange(rotary_dim, head_dim).view(2, -1)
    return torch.cat([rotated, rest], 1).flatten()


def query_scale_table(rope: dict[str, Any], positions: int) -> Tensor | None:
    """[position, 1]: Ministral 3's factor on queries beyond the trained length. None if it is always 1."""
    beta = rope.get("llama_4_scaling_beta")
    if not beta or positions <= rope["original_max_position_embeddings"]:
        return None
    return 1 + beta * torch.log1p(
        torch.arange(positions)[:, None] // rope["original_max_position_embeddings"]
    )


def describe_rope(rope: dict[str, Any]) -> str:
    """The same text however config.json orders or formats the values."""
    values = {name: float(value) if type(value) is int else value for name, value in rope.items()}
    values.pop("type", None)  # the older name of rope_type
    return ",".join(f"{name}={value}" for name, value in sorted(values.items()) if value is not None)
