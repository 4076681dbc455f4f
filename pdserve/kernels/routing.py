"""How a mixture of experts routes. It has no tensors, so a config is read without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts."""

    experts: int
    top_k: int
    normalise: bool  # the chosen weights are made to sum to 1
    scale: float = 1.0
    groups: int = 1  # experts form this many equal groups, of which the best `top_groups` may be chosen from
    top_groups: int = 1
    # Scores are sigmoids, choices add a bias, and a group is as good as its best two. Otherwise scores
    # are a softmax, and a group is as good as its best.
    biased: bool = False
