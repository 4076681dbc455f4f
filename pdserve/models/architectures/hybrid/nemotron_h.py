"""Nemotron-H and Nemotron 3: a layer is only Mamba2, attention without rope, a ReLU² MLP, or experts."""

import math
from dataclasses import replace
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.models.architectures import glm4_moe
from pdserve.models.spec import ExpertSpec, ModelSpec, RecurrentSpec, TensorNames, base_spec

NAMES = ("NemotronHForCausalLM", "nemotron_h")

# Each name of a kind of layer, and its letter in hybrid_override_pattern.
KINDS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
OLDER_NAMES = {
    "attention_head_dim": "head_dim",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_limit": "time_step_limit",
}
TENSORS = TensorNames(
    "embeddings", "norm_f", "norm", "norm", attention="mixer", recurrent="mixer", mlp="mixer"
)


def describe(config: dict[str, Any]) -> ModelSpec:
    config = (
        {"head_dim": 128} | config | {new: config[old] for old, new in OLDER_NAMES.items() if old in config}
    )
    _check(config)
    kinds = config.get("layers_block_type") or config.get("layer_types") or config["hybrid_override_pattern"]
    pattern = [KINDS.get(kind, kind) for kind in kinds]
    if unknown := set(pattern) - set(KINDS.values()):
        raise ValueError(f"{min(unknown)!r} is not a kind of layer")
    layers = {kind: frozenset(i for i, each in enumerate(pattern) if each == kind) for kind in KINDS.values()}
    recurrent = RecurrentSpec(
        "mamba2",
        layers["M"],
        heads=int(config["mamba_num_heads"]),
        key_heads=int(config["n_groups"]),
        key_dim=int(config["ssm_state_size"]),
        value_dim=int(config["mamba_head_dim"]),
        conv_width=int(config["conv_kernel"]),
        conv_bias=bool(config.get("use_conv_bias", True)),
        linear_bias=bool(config.get("use_bias")),
    )
    return replace(
        base_spec(config | {"num_hidden_layers": len(pattern)}, "nemotron_h"),
        norm_eps=float(config.get("layer_norm_epsilon", 1e-5)),
        rotary_dim=0,
        recurrent=recurrent if layers["M"] else None,
        experts=_experts(config, layers["E"]) if layers["E"] else None,
        mlp_layers=layers["-"] | layers["E"],
        activation="relu2",
        mlp_bias=bool(config.get("mlp_bias")),
        names=TENSORS,
    )


def _check(config: dict[str, Any]) -> None:
    for name, wanted in (("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")):
        if config.get(name, wanted) != wanted:
            raise UsageError(f"the {name} {config[name]} is not supported: use a model with {wanted}")
    low, high = config.get("time_step_limit") or (0, None)
    if low or high not in (None, math.inf, {"__float__": "Infinity"}):  # as Transformers 4 and 5 save it
        raise UsageError("a time_step_limit is not supported: use a model whose limit is 0 to infinity")


def _experts(config: dict[str, Any], layers: frozenset[int]) -> ExpertSpec:
    width, shared = int(config["moe_intermediate_size"]), int(config["moe_shared_expert_intermediate_size"])
    latent = int(config.get("moe_latent_size") or 0)
    return ExpertSpec(glm4_moe.read_routing(config), width, layers, shared, block="mixer", latent=latent)
