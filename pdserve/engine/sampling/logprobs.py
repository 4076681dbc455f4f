"""Log-probabilities, computed on the device and read once their step has completed."""

from collections.abc import Callable

import torch
from torch import Tensor

from pdserve.common.request import Logprob

SCORE_ROWS = 128  # prompt positions whose logits exist at once
LOWEST = -9999.0  # JSON has no -inf


def score(logits: Tensor, tokens: Tensor, alternatives: list[int]) -> Callable[[], list[Logprob]]:
    """For each row, its token's log-probability and that many of the likeliest."""
    logprobs = logits.log_softmax(-1, dtype=torch.float32).nan_to_num_(LOWEST, neginf=LOWEST)
    top = logprobs.topk(min(max(alternatives), logits.shape[1]))
    parts = (logprobs.gather(1, tokens.long()[:, None])[:, 0], top.indices, top.values)
    chosen, ids, values = (part.to("cpu", non_blocking=True) for part in parts)

    def read() -> list[Logprob]:
        rows = zip(chosen.tolist(), ids.tolist(), values.tolist(), alternatives, strict=True)
        return [Logprob(value, list(zip(i[:n], v[:n], strict=True))) for value, i, v, n in rows]

    return read
