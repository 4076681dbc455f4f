"""The shapes of the blocks that a layer can have."""

from dataclasses import dataclass
from typing import Any

from pdserve.common.layout import StateLayout
from pdserve.kernels.routing import RecurrenceRule, Routing
from pdserve.models.compressed.spec import CompressedSpec


@dataclass(frozen=True)
class TensorNames:
    """What a checkpoint calls the parts of a model, and of a layer."""

    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    attention: str = "self_attn"
    recurrent: str = "linear_attn"
    mlp: str = "mlp"


@dataclass(frozen=True)
class ExpertSpec:
    routing: Routing
    intermediate: int
    layers: frozenset[int]  # the others have a plain MLP
    shared_intermediate: int = 0  # of the MLP that every token passes as well
    block: str = "mlp"  # these two are names in the checkpoint
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router: str = "gate"  # these three are names within the block
    correction_bias: str = "gate.e_score_correction_bias"
    shared: str = "shared_experts"
    shared_gate: bool = False  # a sigmoid of the token scales the shared MLP's output
    linear_bias: bool = False  # in the router and in every expert's projections
    interleaved: bool = False  # in a fused tensor, gate and up alternate instead of being its halves
    swiglu_limit: float | None = None  # as in the kernels' `Experts`
    latent: int = 0  # if set, tokens are projected to this width for the routed experts, and back
    beside_mlp: bool = False  # their layers have the plain MLP too


@dataclass(frozen=True)
class GroupedQuerySpec:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    rope: dict[str, Any]
    keys_as_values: bool = False  # there is no v_proj: k_proj gives the values too


@dataclass(frozen=True)
class IndexerSpec:
    """It makes latent attention sparse: a token attends only to the `top_k` tokens that score best."""

    heads: int
    head_dim: int  # of the one key that is cached for each token
    top_k: int
    interleaved: bool  # as in LatentSpec
    shared: frozenset[int]  # these layers have no indexer, and use the last selection that was made


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention. `ModelSpec.head_dim` is then the rotated part of a key."""

    query_rank: int | None
    rank: int
    key_dim: int
    value_dim: int
    scale: float
    interleaved: bool  # the checkpoint rotates neighbours, not halves
    indexer: IndexerSpec | None = None


@dataclass(frozen=True)
class RecurrentSpec:
    """Layers that keep one state for a request, in place of each token's KV."""

    rule: RecurrenceRule
    layers: frozenset[int]
    heads: int
    key_heads: int  # Mamba2 calls them groups
    key_dim: int  # Mamba2's state size
    value_dim: int
    conv_width: int
    conv_bias: bool = False
    linear_bias: bool = False
    packed_by_key_head: bool = False  # the checkpoint has each key head's q, k, v and z rows together
    matrix_dtype: str = "float32"  # --mamba-ssm-dtype

    def __post_init__(self) -> None:
        if min(self.heads, self.key_heads, self.key_dim, self.value_dim, self.conv_width - 1) < 1:
            raise ValueError("recurrent layers need positive sizes, and a convolution of at least 2 tokens")
        if self.heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.heads} recurrent heads")

    @property
    def state(self) -> StateLayout:
        sizes = self.heads, self.key_heads, self.key_dim, self.value_dim, self.conv_width - 1
        return StateLayout(len(self.layers), *sizes, self.matrix_dtype)

    def parameters(self, hidden: int) -> int:
        """Of one layer's projections and convolution."""
        channels, gates = self.state.channels, self.heads * (2 if self.rule == "delta" else 1)
        return hidden * (channels + gates + 2 * self.heads * self.value_dim) + channels * self.conv_width


@dataclass(frozen=True)
class LayerSpec:
    """What may differ from one layer of a model to the next."""

    mixer: (
        GroupedQuerySpec | LatentSpec | CompressedSpec | RecurrentSpec | None
    )  # the block that mixes tokens
    experts: ExpertSpec | None  # None for a plain MLP
    has_mlp: bool = True
