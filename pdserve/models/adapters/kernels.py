"""Wraps a backend's kernels, so that a model's blocks apply adapters without knowing of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pdserve.kernels.interface import Attention, Batch, Kernels, LatentAttention, Linear, Norm
from pdserve.kernels.lora.interface import LoraKernels, LowRank
from pdserve.kernels.routing import Activation
from pdserve.models.adapters.latent import AdaptedLatent


class AdaptedKernels:
    """The base projection runs as it would without adapters, in any format, and their term is added to it."""

    def __init__(self, base: Kernels, lora: LoraKernels) -> None:
        self._base, self._lora = base, lora
        self._weights: dict[int, LowRank] = {}  # both by the id of a projection that the model keeps
        self._latents: dict[int, AdaptedLatent] = {}
        self._places = torch.empty(0)  # of the step's tokens, for those
        self._groups: Any = None
        self._tokens = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def adapt(self, projection: object, weights: LowRank) -> None:
        if isinstance(projection, LatentAttention):
            self._latents[id(projection)] = AdaptedLatent(projection, weights)
        else:
            self._weights[id(projection)] = weights

    def begin_step(self, slots: Tensor, places: Tensor) -> None:
        self._groups, self._tokens = self._lora.group(slots, places), len(slots)
        if self._latents:
            self._places = places[slots]

    def add_term(
        self, x: Tensor, projection: object, out: Tensor, activation: Activation | None = None
    ) -> Tensor:
        """Add the adapters' term to a projection's output, as `LoraKernels.add` does."""
        if not (weights := self._weights.get(id(projection))):
            return out
        assert len(x) == self._tokens, "an adapted projection takes the step's own tokens"
        return self._lora.add(x, weights, self._groups, out, activation)

    def norm_linear(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        if id(linear) not in self._weights:
            return self._base.norm_linear(x, norm, linear)
        x = self._base.normalize(x, norm) if norm else x
        return self.add_term(x, linear, self._base.norm_linear(x, None, linear))

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        gate_up: Linear,
        activation: Activation = "silu",
        down: Linear | None = None,
    ) -> Tensor:
        if id(gate_up) not in self._weights:
            down = None if id(down) in self._weights else down  # an adapter needs its input unquantised
            return self._base.norm_gated_linear(x, norm, gate_up, activation, down)
        x = self._base.normalize(x, norm)
        return self.add_term(x, gate_up, self._base.norm_linear(x, None, gate_up), activation)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self._base.linear_add(x, linear, residual)
        self.add_term(x, linear, residual)

    def attend_latent(
        self, q: Tensor, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> Tensor:
        return self._attend(self._base.attend_latent, q, compressed, attention, cache, batch)

    def attend_selected(
        self, q: Tensor, compressed: Tensor, attention: LatentAttention, *rest: Any
    ) -> Tensor:
        return self._attend(self._base.attend_selected, q, compressed, attention, *rest)

    def warm_up(self, attention: Attention | LatentAttention, cache: Tensor, dtype: torch.dtype) -> None:
        latent = self._latents.get(id(attention))
        self._base.warm_up(latent.unabsorbed if latent else attention, cache, dtype)

    def _attend(
        self,
        kernel: Callable[..., Tensor],
        q: Tensor,
        compressed: Tensor,
        attention: LatentAttention,
        *rest: Any,
    ) -> Tensor:
        if latent := self._latents.get(id(attention)):
            return latent.attend(q, self._places, lambda own, plain: kernel(own, compressed, plain, *rest))
        return kernel(q, compressed, attention, *rest)
