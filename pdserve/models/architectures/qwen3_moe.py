"""Qwen3 with a mixture of experts."""

from dataclasses import replace
from typing import Any

from pdserve.kernels.routing import Routing
from pdserve.models.architectures import qwen3
from pdserve.models.spec import ExpertSpec, ModelSpec

NAMES = ("Qwen3MoeForCausalLM", "qwen3_moe", "qwen3_vl_moe_text")


def describe(config: dict[str, Any]) -> ModelSpec:
    # Here a sliding window applies to every layer, whatever else the config says.
    spec = qwen3.describe({"head_dim": None} | config | {"max_window_layers": 0, "layer_types": None})
    count = int(config.get("num_experts") or config["num_local_experts"])
    normalise = bool(config.get("norm_topk_prob")) or config.get("model_type") == "qwen3_vl_moe_text"
    routing = Routing(count, int(config["num_experts_per_tok"]), normalise)
    step = int(config.get("decoder_sparse_step", 1))
    layers = frozenset(range(step - 1, spec.layers, step)) - set(config.get("mlp_only_layers") or ())
    experts = ExpertSpec(routing, int(config["moe_intermediate_size"]), layers)
    return replace(spec, model_type="qwen3_moe", experts=experts)
