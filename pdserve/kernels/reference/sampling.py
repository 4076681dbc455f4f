"""Seeded sampling with temperature, top-k, top-p and min-p."""

import math

import torch
from torch import Tensor

from pdserve.kernels.interface import SamplingTable
from pdserve.kernels.reference.noise import gumbel


def lowest_kept(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> float:
    """The smallest of one row's temperature-scaled logits that survives the cuts."""
    floor = float(scaled.max()) + math.log(min_p) if min_p > 0 else -math.inf
    cuts_by_rank = 0 < top_k < len(scaled)
    if cuts_by_rank:
        kth = scaled.topk(top_k).values[-1]
        floor = max(floor, float(kth))
        scaled = scaled[scaled >= kth]
    if top_p < 1:
        ordered = scaled.sort(descending=True).values
        probabilities = ordered.double().softmax(0)
        mass_above = probabilities.cumsum(0) - probabilities
        floor = max(floor, float(ordered[max(int((mass_above < top_p).sum()) - 1, 0)]))
    return floor


def sample(logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
    peaks, tokens = logits.max(-1)  # a NaN counts as the maximum
    is_finite = peaks.isfinite()
    rows = ((table.temperature[slots] > 0) & is_finite).nonzero().flatten().tolist()
    for row in rows:
        slot = int(slots[row])
        values = logits[row].float()
        scaled = (values - values.max()) / table.temperature[slot]
        floor = lowest_kept(
            scaled, int(table.top_k[slot]), float(table.top_p[slot]), float(table.min_p[slot])
        )
        seed, position = table.seed[slot : slot + 1].cpu().numpy(), positions[row : row + 1].cpu().numpy()
        noise = torch.from_numpy(gumbel(seed, position, len(scaled))[0]).to(scaled.device)
        tokens[row] = (scaled + noise).masked_fill(scaled < floor, -math.inf).argmax()
    return torch.stack([tokens, ~is_finite]).int()
