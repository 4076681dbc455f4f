"""MoE routing and activation settings. They have no tensors, so a config can be read without torch."""

from dataclasses import dataclass
from typing import Literal

# Of an MLP's gate, and GELU is the tanh approximation. An MLP with "relu2" has no gate: it squares relu(up).
# "clamped_silu" is only for experts: SiLU, after their `swiglu_limit` has clamped gate and up.
Activation = Literal["silu", "gelu", "relu2", "clamped_silu"]
RecurrenceRule = Literal["delta", "mamba2"]  # Gated DeltaNet, or Mamba2
SWIGLU_ALPHA = 1.702  # the slope of the sigmoid in gpt-oss's clamped SwiGLU


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts."""

    experts: int
    top_k: int
    normalise: bool  # the chosen weights are made to sum to 1
    scale: float = 1.0
    groups: int = 1  # grouped top-k: a token chooses only among the best `top_groups` of these groups
    top_groups: int = 1
    # True, as in DeepSeek-V3: sigmoid scores, a correction bias for top-k, and groups ranked by the sum
    # of their top two. False: softmax scores, and groups ranked by their best.
    biased: bool = False
    softplus: bool = False  # as in DeepSeek-V4: a score is the square root of its logit's softplus
