"""DeepSeek-V3.2: V3, with an indexer that selects the tokens to which each token attends."""

from dataclasses import replace
from typing import Any

from pdserve.models.architectures import deepseek_v3
from pdserve.models.spec import IndexerSpec, ModelSpec

NAMES = ("DeepseekV32ForCausalLM", "deepseek_v32")


def describe(config: dict[str, Any]) -> ModelSpec:
    return with_indexer(deepseek_v3.describe({"first_k_dense_replace": 3} | config), config, "deepseek_v32")


def with_indexer(
    spec: ModelSpec,
    config: dict[str, Any],
    model_type: str,
    interleaved: bool = False,
    shared: frozenset[int] = frozenset(),
) -> ModelSpec:
    assert spec.latent
    heads, head_dim, top_k = (int(config[f"index_{size}"]) for size in ("n_heads", "head_dim", "topk"))
    if min(heads, top_k) < 1 or head_dim < spec.head_dim or not spec.latent.query_rank:
        raise ValueError(
            "an indexer needs a q_lora_rank, a positive index_n_heads and index_topk, and an index_head_dim "
            "of at least qk_rope_head_dim"
        )
    indexer = IndexerSpec(heads, head_dim, top_k, interleaved, shared)
    return replace(spec, model_type=model_type, latent=replace(spec.latent, indexer=indexer))
