"""Mixtral: Mistral with a mixture of experts."""

from dataclasses import replace
from typing import Any

from pdserve.kernels.routing import Routing
from pdserve.models.spec import ExpertSpec, ModelSpec, base_spec

NAMES = ("MixtralForCausalLM", "mixtral")


def describe(config: dict[str, Any]) -> ModelSpec:
    spec = base_spec(config, "mixtral")
    routing = Routing(int(config["num_local_experts"]), int(config["num_experts_per_tok"]), normalise=True)
    layers = frozenset(range(spec.layers))
    experts = ExpertSpec(
        routing, spec.intermediate, layers, block="block_sparse_moe", projections=("w1", "w3", "w2")
    )
    return replace(spec, window=config.get("sliding_window"), experts=experts)
