"""Compares a model on the paged cache with its own forward pass, before it serves.

This finds what `describe` cannot see: any layer that mixes tokens outside the attention interface, numbers
tokens by their place in the batch, or computes attention in a way that its arguments do not say.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pdserve.kernels.interface import Batch, Chunk
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.models.fallback.model import TransformersModel
from pdserve.models.fallback.spec import FallbackSpec, one_line, refusal

PROMPT_TOKENS = 12
TOLERANCE = 1e-3  # of a token's logits, relative to their spread
NARROW = (torch.bfloat16, torch.float16)


class _InFloat32(TorchFunctionMode):
    """Widens each weight as it is used. In 16 bits, rounding would be as large as many faults."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        widens = any(torch.is_tensor(x) and x.dtype == torch.float32 for x in (*args, *kwargs.values()))

        def wide(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return torch.float32 if value in NARROW else value
            return value.float() if widens and torch.is_tensor(value) and value.dtype in NARROW else value

        result = func(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()})
        return result.float() if func is F.embedding else result


def check_against_own_forward(module: Any, spec: FallbackSpec) -> None:
    name, length, rng = type(module).__name__, min(PROMPT_TOKENS, spec.max_positions), random.Random(0)
    prompts = torch.tensor([rng.choices(range(spec.vocab_size), k=length) for _ in range(2)]).to(
        module.device
    )
    experts = module.get_experts_implementation()
    module.set_attn_implementation("eager")
    module.set_experts_implementation("eager")  # the grouped kernels take only 16 bits on a GPU
    try:
        with torch.inference_mode(), _InFloat32():
            expected = torch.stack(
                [module(input_ids=each[None], use_cache=True).logits[0] for each in prompts]
            )
            paged = _paged_logits(module, spec, prompts)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # from Transformers' code
        raise refusal(name, f"a trial run failed ({one_line(error)})") from None
    module.set_experts_implementation(experts)
    if not expected.isfinite().all():
        raise refusal(name, "its own forward pass gives NaN or infinity", "check its weights and --dtype")
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    # The median, because a near tie between two experts may change a few tokens.
    distance = float(((paged - expected).norm(dim=-1) / spread.clamp(min=1e-12)).median())
    if not distance < TOLERANCE:
        raise refusal(
            name,
            f"its logits on the paged cache differ from its own by {distance:.1%}, so its layers mix or "
            "number tokens outside the attention interface",
        )


def _paged_logits(module: Any, spec: FallbackSpec, prompts: Tensor) -> Tensor:
    """[prompt, token, vocabulary], from two steps that each have a chunk of both prompts."""
    length, device = prompts.shape[1], prompts.device
    model = TransformersModel(
        module, spec, spec.cache_groups(frees_windows=False), ReferenceKernels(), length
    )
    caches = model.caches(torch.zeros(spec.kv_layout(length, 4).shape(3), device=device), length)
    hidden = torch.zeros(*prompts.shape, spec.hidden, device=device)

    def ints(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    for start, end in ((0, length // 3), (length // 3, length)):
        count = end - start
        chunks = [Chunk(slot * count, count, slot, start) for slot in range(2)]
        positions, slots = ints([*range(start, end)] * 2), ints([0] * count + [1] * count)
        batch = Batch(positions, slots, ints([[1], [2]]), ints([0]), 0, ints(chunks), chunks)
        out = hidden.new_empty(2 * count, spec.hidden)
        model.forward(prompts[:, start:end].flatten(), out, batch, caches)
        hidden[:, start:end] = out.view(2, count, -1)
    return model.logits(hidden.flatten(0, 1)).view(*prompts.shape, -1)
