"""A model's shape and variant, read from its config.json."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.common.layout import KVLayout, LayerGroups, LayerMap, PoolLayout, StateLayout
from pdserve.kernels.routing import Activation, RecurrenceRule, Routing
from pdserve.models.compressed.spec import CompressedGroups, CompressedSpec
from pdserve.models.formats.settings import Quantization, read_quantization

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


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


@dataclass(frozen=True)
class ModelSpec:
    model_type: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    norm_eps: float
    rope: dict[str, Any]  # rope_type, rope_theta and that type's parameters
    tied_embeddings: bool
    stored_dtype: str
    quantization: Quantization | None = None  # of the checkpoint
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    experts: ExpertSpec | None = None
    latent: LatentSpec | None = None
    compressed: CompressedSpec | None = None
    recurrent: RecurrentSpec | None = None
    full_layers: frozenset[int] = frozenset()  # these attend to every token, whatever `window` says
    window_rope: dict[str, Any] | None = None  # replaces `rope` in layers with a window
    full_attention: GroupedQuerySpec | None = None  # of the layers without a window, if their heads differ
    rotary_dim: int | None = None  # rope turns only this many of a head's first dimensions
    qk_norm_across_heads: bool = False  # one norm over all of q, and one over all of k
    attention_scale: float | None = None  # None is 1 / sqrt(head_dim)
    attention_soft_cap: float | None = None
    sinks: bool = False
    attention_gate: bool = False  # q_proj also gives a gate, whose sigmoid scales attention's output
    activation: Activation = "silu"  # of MLPs and experts
    post_norms: bool = False  # a block's output is normalised too, before it is added to the residual
    norm_offset: float = 0.0  # added to every stored norm weight
    embedding_scale: float | None = None
    logit_soft_cap: float | None = None
    head_is_optional: bool = False  # the embeddings are tied if the checkpoint stores no LM head
    mlp_layers: frozenset[int] | None = None  # if set, these have only an MLP, and the others only a mixer
    names: TensorNames = TensorNames()
    v_norm: bool = False  # each head's values get an RMS norm with no weight
    layer_scalars: bool = False  # this and the next three are Gemma 4's: see models/gemma4.py
    per_layer_input: int = 0  # the size of each layer's own embedding of a token
    shared_kv_layers: int = 0  # the last so many layers have no KV, and read an earlier layer's
    double_wide_mlp: bool = False  # in those layers
    pooling: str = "none"  # how an embedding model makes its vectors, in words

    def layer(self, index: int) -> LayerSpec:
        window = None if index in self.full_layers else self.window
        rope = self.window_rope if window and self.window_rope else self.rope
        attention = self.latent or GroupedQuerySpec(self.heads, self.kv_heads, self.head_dim, window, rope)
        if self.full_attention and not window:
            attention = self.full_attention
        mixer = (
            self.recurrent
            if self.recurrent and index in self.recurrent.layers
            else self.compressed or attention
        )
        experts = self.experts if self.experts and index in self.experts.layers else None
        if self.mlp_layers is None:
            return LayerSpec(mixer, experts)
        return LayerSpec(None, experts) if index in self.mlp_layers else LayerSpec(mixer, None, has_mlp=False)

    def kv_source(self, index: int) -> int | None:
        """The layer whose KV this one reads, if it has none of its own: the last of its kind that has."""
        own = self.layers - self.shared_kv_layers
        earlier = range(own if index >= own else 0)
        return max((each for each in earlier if self.layer(each) == self.layer(index)), default=None)

    def mlp_width(self, index: int) -> int:
        """Of the layer's plain MLP, or 0 if it has none."""
        layer = self.layer(index)
        if not layer.has_mlp or (layer.experts and not layer.experts.beside_mlp):
            return 0
        return self.intermediate * (2 if self.double_wide_mlp and self.kv_source(index) is not None else 1)

    @property
    def indexer(self) -> IndexerSpec | None:
        return self.latent.indexer if self.latent else None

    def latent_columns(self) -> list[range]:
        """Where each layer of latent attention lies in a page, in units of one value for each token.

        Only some layers have index keys, but a hand-off sends a page in equal parts, each as soon as its
        layer is done. So a layer may reach into later layers' parts, and never into an earlier one's.
        """
        widths, each, columns = self._latent_widths(), self._latent_width(), [range(0)]
        for layer, width in enumerate(widths):
            start = max(columns[-1].stop, layer * each)
            columns.append(range(start, start + width))
        return columns[1:]

    @property
    def mlp_matrices(self) -> int:
        return 2 if self.activation == "relu2" else 3

    @property
    def head_shapes(self) -> list[tuple[int, int]]:
        """Each different (KV heads, head size) among the layers."""
        shapes = {(self.kv_heads, self.head_dim)} if self.window or not self.full_attention else set()
        if full := self.full_attention:
            shapes.add((full.kv_heads, full.head_dim))
        return sorted(shapes)

    @property
    def layer_windows(self) -> dict[int, int | None]:
        """The window of each layer that has KV."""
        mixers = {index: self.layer(index).mixer for index in range(self.layers - self.shared_kv_layers)}
        return {
            index: mixer.window if isinstance(mixer, GroupedQuerySpec) else None
            for index, mixer in mixers.items()
            if isinstance(mixer, GroupedQuerySpec | LatentSpec | CompressedSpec)
        }

    def cache_groups(self, frees_windows: bool = True, element_bytes: int = 2) -> LayerGroups:
        """Without `frees_windows`, a page has every layer and none is given back."""
        if self.compressed:
            return self.compressed.cache_groups(frees_windows, element_bytes)
        windows = self.layer_windows
        if not frees_windows:
            assert len(self.head_shapes) == 1, "layers of different shapes cannot share a page"
            return LayerGroups.of(dict.fromkeys(windows))
        widths = {window: self._layer_layout(index, 1, 1, 1).page_bytes for index, window in windows.items()}
        return LayerGroups.of(windows, widths)

    def pool_layout(self, groups: LayerGroups, page_size: int, element_bytes: int) -> PoolLayout:
        if isinstance(groups, CompressedGroups):
            return groups.layout(page_size, element_bytes)
        members = {group: layer for layer, (group, _) in groups.places.items()}
        layouts = tuple(
            self._layer_layout(members[group], size, page_size, element_bytes)
            for group, size in enumerate(groups.sizes)
        )
        layers, recurrent = range(self.layers), self.recurrent.layers if self.recurrent else ()
        starts = [[groups.before(n, at) * kv.head_bytes for at in layers] for n, kv in enumerate(layouts)]
        if self.indexer:
            starts = [[each.start * page_size * element_bytes for each in self.latent_columns()]]
        kv = tuple((*each, kv.layers * kv.head_bytes) for each, kv in zip(starts, layouts, strict=True))
        states = tuple(sum(each < at for each in recurrent) for at in range(self.layers + 1))
        state = self.recurrent.state if self.recurrent else None
        return PoolLayout(layouts, state, LayerMap(self.cuts, kv, states))

    @property
    def cuts(self) -> tuple[int, ...]:
        """The layers at which a pipeline stage may begin, then their count. Some need an earlier layer."""
        sources = [source for layer in range(self.layers) if (source := self.kv_source(layer)) is not None]
        shared = self.indexer.shared if self.indexer else ()
        return *(n for n in range(min(sources, default=self.layers - 1) + 1) if n not in shared), self.layers

    @property
    def layer_parameters(self) -> int:
        """The parameters of all layers' weight matrices."""
        return sum(self.mixer_parameters(index) + self._mlp_parameters(index) for index in range(self.layers))

    def mixer_parameters(self, index: int) -> int:
        mixer = self.layer(index).mixer
        if mixer is None:
            return 0
        if isinstance(mixer, RecurrentSpec):
            return mixer.parameters(self.hidden)
        if isinstance(mixer, CompressedSpec):
            return mixer.parameters(index, self.hidden)
        if isinstance(mixer, GroupedQuerySpec):
            kv = 0 if self.kv_source(index) is not None else 1 if mixer.keys_as_values else 2
            heads = (2 + self.attention_gate) * mixer.heads + kv * mixer.kv_heads
            return heads * mixer.head_dim * self.hidden
        queries = self.heads * (mixer.key_dim + self.head_dim)
        count = (self.hidden + queries) * mixer.query_rank if mixer.query_rank else self.hidden * queries
        count += self.hidden * (mixer.rank + self.head_dim + self.heads * mixer.value_dim)
        if (indexer := mixer.indexer) and mixer.query_rank and index not in indexer.shared:
            count += indexer.heads * indexer.head_dim * mixer.query_rank
            count += self.hidden * (indexer.head_dim + indexer.heads)
        return count + mixer.rank * self.heads * (mixer.key_dim + mixer.value_dim)

    @property
    def embedding_parameters(self) -> int:
        """With the per-layer embeddings and their projections, which are never quantised either."""
        per_layer = self.layers * self.per_layer_input * (self.vocab_size + 3 * self.hidden)
        return self.vocab_size * self.hidden * (1 if self.tied_embeddings else 2) + per_layer

    def kv_layout(self, page_size: int, element_bytes: int) -> KVLayout:
        """A page with every attention layer, for a model in which they are all of one shape."""
        return self.pool_layout(self.cache_groups(frees_windows=False), page_size, element_bytes).groups[0]

    def check_sizes(self, tp_size: int, ep_size: int) -> None:
        """Raise unless the model can be sharded with these sizes."""
        if ep_size > 1 and not self.experts:
            raise UsageError("--ep-size is for mixtures of experts, and this model is dense: leave it out")
        if tp_size % ep_size or (self.experts and self.experts.routing.experts % ep_size):
            assert self.experts
            raise UsageError(
                f"--ep-size {ep_size} must divide both --tp-size {tp_size} and the model's "
                f"{self.experts.routing.experts} experts: choose one that does"
            )
        if problem := self._indivisible(tp_size, ep_size):
            sizes = [n for n in range(ep_size, self.heads + 1, ep_size) if not self._indivisible(n, ep_size)]
            raise UsageError(
                f"a tensor-parallel size of {tp_size} does not divide this model's {problem}: use one of "
                f"{', '.join(map(str, sizes))}"
            )

    def _mlp_parameters(self, index: int) -> int:
        count = self.mlp_matrices * self.hidden * self.mlp_width(index)
        if experts := self.layer(index).experts:
            routed = experts.routing.experts * experts.intermediate * (experts.latent or self.hidden)
            count += self.mlp_matrices * (routed + self.hidden * experts.shared_intermediate)
            count += 2 * self.hidden * experts.latent
        return count

    def _latent_widths(self) -> list[int]:
        assert self.latent
        latent, indexer = self.latent.rank + self.head_dim, self.indexer
        return [
            latent + (indexer.head_dim if indexer and layer not in indexer.shared else 0)
            for layer in range(self.layers)
        ]

    def _latent_width(self) -> int:
        """The least size of a page's equal parts with which each layer and those after it still fit."""
        totals = accumulate(reversed(self._latent_widths()))
        return max(-(-total // layers) for layers, total in enumerate(totals, 1))

    def _layer_layout(self, index: int, layers: int, page_size: int, element_bytes: int) -> KVLayout:
        """Of a page with so many layers like this one."""
        mixer = self.layer(index).mixer
        if isinstance(mixer, LatentSpec):
            return KVLayout(layers, 1, page_size, self._latent_width(), element_bytes, parts=1)
        assert isinstance(mixer, GroupedQuerySpec)
        return KVLayout(layers, mixer.kv_heads, page_size, mixer.head_dim, element_bytes)

    def _indivisible(self, size: int, ep_size: int) -> str | None:
        if self.heads % size:
            return f"{self.heads} attention heads"
        for kv_heads, _ in self.head_shapes:
            if kv_heads % size and size % kv_heads:
                return f"{kv_heads} KV heads"
        if self.compressed and (groups := self.compressed.output_groups) % size and size % groups:
            return f"{groups} groups of attention heads"
        if self.layers * self.per_layer_input % size:
            return "per-layer embeddings"
        if self.recurrent and self.recurrent.key_heads % size:
            return f"{self.recurrent.key_heads} key heads in its recurrent layers"
        widths = [(self.mlp_width(index), size) for index in range(self.layers)]
        if experts := self.experts:
            widths += [(experts.shared_intermediate, size), (experts.intermediate, size // ep_size)]
        return next((f"MLP width of {width}" for width, parts in widths if width % parts), None)


def read_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope["rope_type"] = rope.get("rope_type") or rope.pop("type", None) or "default"
    if rope["rope_type"] == "mrope":  # its three position axes are equal for text
        rope["rope_type"] = "default"
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta") or 10000.0
    rope.setdefault("rope_theta", theta)
    if rope["rope_type"] not in ROPE_TYPES:
        raise UsageError(
            f"rope scaling of type {rope['rope_type']} is not supported: use a model with one of "
            f"{', '.join(ROPE_TYPES)}"
        )
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if rope["rope_type"] != "default":
        rope["factor"] = float(rope["factor"])
    return rope


def patterned_windows(config: dict[str, Any], period: int) -> dict[str, Any]:
    """A spec's `window` and `full_layers`: by `layer_types`, or else every `period`-th layer is full."""
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    if kinds and (len(kinds) < len(layers) or set(kinds) - {"sliding_attention", "full_attention"}):
        raise ValueError("layer_types must say sliding_attention or full_attention for each layer")
    full = frozenset(
        layer
        for layer in layers
        if (kinds[layer] == "full_attention" if kinds else (layer + 1) % period == 0)
    )
    if len(full) == len(layers):
        return {"window": None}
    return {"window": int(config["sliding_window"]), "full_layers": full}


def qwen_windows(config: dict[str, Any]) -> dict[str, Any]:
    """A spec's `window` and `full_layers`, from the settings that Qwen's models have."""
    layers, kinds = range(config["num_hidden_layers"]), config.get("layer_types")
    full = frozenset(
        layer
        for layer in layers
        if (kinds[layer] != "sliding_attention" if kinds else layer < config.get("max_window_layers", 28))
    )
    if not config.get("use_sliding_window") or not config.get("sliding_window") or len(full) == len(layers):
        return {"window": None}
    return {"window": int(config["sliding_window"]), "full_layers": full}


def qwen_window(config: dict[str, Any]) -> int | None:
    """For an architecture whose layers are all alike. Users' own files may call it."""
    windows = qwen_windows(config)
    if windows.get("full_layers"):
        raise UsageError(
            "only some layers have a sliding window: use qwen_windows in this architecture's file"
        )
    return windows["window"]


def base_spec(config: dict[str, Any], model_type: str, partial_rope: bool = False) -> ModelSpec:
    """The fields that all architectures name alike. Each one's file changes the rest."""
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise UsageError(
            f"the activation {config['hidden_act']} is not supported natively: try --model-impl transformers"
        )
    if (config.get("sliding_window") or 0) < 0:
        raise ValueError("sliding_window is negative")
    hidden, heads = int(config["hidden_size"]), int(config["num_attention_heads"])
    rope = read_rope(config)
    rotated = float(rope.pop("partial_rotary_factor", None) or config.get("partial_rotary_factor") or 1)
    if rotated != 1 and not partial_rope:
        raise UsageError(
            f"partial rotary embeddings are not supported in {model_type} models: use one that rotates "
            "whole heads"
        )
    head_dim = int(config.get("head_dim") or hidden // heads)
    rotary_dim = int(head_dim * rotated)
    if rotated != 1 and (rotary_dim % 2 or not 0 < rotary_dim < head_dim):
        raise ValueError(f"rope cannot turn {rotary_dim} of a head's {head_dim} dimensions")
    positions = int(config["max_position_embeddings"])
    if rope["rope_type"] == "yarn":  # YaRN is switched on by hand, without raising the stated length
        positions = max(positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    return ModelSpec(
        model_type=model_type,
        layers=int(config["num_hidden_layers"]),
        hidden=hidden,
        intermediate=int(config["intermediate_size"]),
        heads=heads,
        kv_heads=int(config.get("num_key_value_heads") or heads),
        head_dim=head_dim,
        vocab_size=int(config["vocab_size"]),
        max_positions=positions,
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope=rope,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        stored_dtype=str(config.get("dtype") or config.get("torch_dtype") or "bfloat16"),
        quantization=read_quantization(config.get("quantization_config")),
        rotary_dim=None if rotated == 1 else rotary_dim,
    )


@contextmanager
def reading_config(owner: str) -> Iterator[None]:
    """Name a missing or bad value in the config.json of a model or a head."""
    try:
        yield
    except KeyError as error:
        raise UsageError(f"config.json lacks {error}: restore the file from the {owner}'s source") from error
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UsageError(
            f"config.json has a bad value ({error}): restore it from the {owner}'s source"
        ) from error
