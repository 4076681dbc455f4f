"""A whole model's shape, and the sizes that follow from it."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from pdserve.common.errors import UsageError
from pdserve.common.layout import KVLayout, LayerGroups, LayerMap, PoolLayout
from pdserve.kernels.routing import Activation
from pdserve.models.compressed.spec import CompressedGroups, CompressedSpec
from pdserve.models.formats.settings import Quantization
from pdserve.models.spec.layers import (
    ExpertSpec,
    GroupedQuerySpec,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    RecurrentSpec,
    TensorNames,
)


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
    names: TensorNames = field(default_factory=TensorNames)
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
    def residual_streams(self) -> int:
        return self.compressed.streams.count if self.compressed else 1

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

    @property
    def active_parameters(self) -> int:
        """Those of `layer_parameters` that one token uses."""
        idle = 0
        if experts := self.experts:
            unused = len(experts.layers) * (experts.routing.experts - experts.routing.top_k)
            idle = unused * self.mlp_matrices * experts.intermediate * (experts.latent or self.hidden)
        return self.layer_parameters - idle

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
