"""What one rank of a layout has to read and multiply, counted from the model's layers.

The counts cover every layer, also in a pipeline: a step passes through all of its stages.
"""

from collections import Counter
from typing import Literal, NamedTuple

from pdserve.common.layout import Shard
from pdserve.models.compressed.spec import CompressedSpec
from pdserve.models.formats.sizing import in_memory, weight_parts
from pdserve.models.spec import GroupedQuerySpec, LatentSpec, LayerSpec, RecurrentSpec
from pdserve.sim.config import Parallel
from pdserve.sim.estimate.model import PlannedModel

Arithmetic = Literal["16bit", "fp8", "block fp8", "4bit"]
LATENT_HEAD_TILE = 16  # the latent kernel pads fewer heads to this many


class WeightKind(NamedTuple):
    arithmetic: Arithmetic
    bytes_each: float


class AttentionWork(NamedTuple):
    """Of one layer, for one key."""

    kind: Literal["heads", "latent", "index"]
    heads: int
    dims: int  # that a head multiplies: those of the key, and of the value
    key_bytes: int
    bound: int | None = None  # the context beyond which a token attends to no more keys
    expanded_dims: int = 0  # a long chunk first projects latents up to this many
    ratio: int = 1  # tokens that one key stands for


class RankWork:
    def __init__(self, model: PlannedModel, parallel: Parallel) -> None:
        self.model, self.parallel, self.spec = model, parallel, model.spec
        spec, ranks = model.spec, parallel.attn_tp
        self.matrices = Counter[WeightKind]()  # parameters that every token passes
        self.expert_layers = Counter[WeightKind]()
        self.attention = Counter[AttentionWork]()  # layers
        self.recurrent_layers = self.latent_layers = 0
        self.head = spec.vocab_size * spec.hidden / ranks
        for part in weight_parts(spec):
            if part.name and ".experts.0." in part.name:
                self.expert_layers[self._kind(part.name)] += 1
            else:
                self.matrices[self._kind(part.name)] += part.parameters // ranks
        layers = [spec.layer(index) for index in range(spec.layers)]
        self.blocks = sum(bool(layer.mixer) + layer.has_mlp for layer in layers)
        for index, layer in enumerate(layers):
            self._add_mixer(index, layer)
        self.state_bytes = spec.recurrent.state.total_bytes / ranks if spec.recurrent else 0.0
        self.local_experts = self.expert_parameters = 0
        if experts := spec.experts:
            copies = experts.routing.experts + parallel.ep_num_redundant_experts
            self.local_experts = copies // parallel.ep_size
            width = experts.intermediate * parallel.ep_size // parallel.tp_size
            self.expert_parameters = spec.mlp_matrices * (experts.latent or spec.hidden) * width

    @property
    def reach(self) -> float:
        """The chance that a token has an expert on a given rank."""
        return (
            1 - (1 - 1 / self.parallel.ep_size) ** self.spec.experts.routing.top_k if self.spec.experts else 0
        )

    @property
    def kernels(self) -> set[str]:
        """The kinds that it needs, of those with an efficiency of their own."""
        uses = {
            "experts": self.expert_layers,
            "dispatch to experts": self.parallel.dispatches,
            "latent attention": self.latent_layers,
            "recurrent layers": self.recurrent_layers,
            "fp8 KV": self.model.has_fp8_kv,
        }
        formats = {kind.arithmetic for kind in (*self.matrices, *self.expert_layers)} - {"16bit"}
        return {name for name, used in uses.items() if used} | {f"{each} weights" for each in formats}

    @property
    def weight_bytes(self) -> float:
        """On the fullest GPU."""
        experts = self.local_experts * self.expert_parameters
        layers = sum(count * kind.bytes_each for kind, count in self.matrices.items())
        layers += sum(count * experts * kind.bytes_each for kind, count in self.expert_layers.items())
        embeddings = self.spec.embedding_parameters * self.model.value_bytes / self.parallel.attn_tp
        return layers * self.model.stage_share(self.parallel) + embeddings

    def _kind(self, matrix: str | None) -> WeightKind:
        """None stands for matrices that are never quantised."""
        stored = self.spec.quantization
        scheme = in_memory(stored.scheme(matrix) if stored and matrix else None, self.model.quantization)
        if scheme is None or matrix is None:
            return WeightKind("16bit", self.model.value_bytes)
        if scheme.bits == 8:
            return WeightKind("block fp8" if scheme.group else "fp8", scheme.bytes_per_weight)
        return WeightKind("4bit", scheme.bytes_per_weight)

    def _add_mixer(self, index: int, layer: LayerSpec) -> None:
        mixer = layer.mixer
        spec, ranks, wide = self.spec, self.parallel.attn_tp, self.model.kv_value_bytes
        copied = 0  # parameters beyond this rank's even share, because several ranks need them
        if isinstance(mixer, RecurrentSpec):
            self.recurrent_layers += 1
        elif isinstance(mixer, GroupedQuerySpec):
            kv_heads, dims = len(Shard(0, ranks).kv_heads(mixer.kv_heads)), 2 * mixer.head_dim
            work = AttentionWork("heads", mixer.heads // ranks, dims, kv_heads * dims * wide, mixer.window)
            self.attention[work] += 1
            copied = spec.hidden * dims * (kv_heads * ranks - mixer.kv_heads) // ranks
        elif isinstance(mixer, LatentSpec):
            self.latent_layers += 1
            cached, indexer = mixer.rank + spec.head_dim, mixer.indexer
            heads, bound = max(spec.heads // ranks, LATENT_HEAD_TILE), indexer.top_k if indexer else None
            expanded = 0 if indexer else mixer.key_dim + spec.head_dim + mixer.value_dim
            work = AttentionWork("latent", heads, cached + mixer.rank, cached * wide, bound, expanded)
            self.attention[work] += 1
            if indexer and index not in indexer.shared:
                work = AttentionWork("index", indexer.heads, indexer.head_dim, indexer.head_dim * wide)
                self.attention[work] += 1
            copied = spec.hidden * ((mixer.query_rank or 0) + cached) * (ranks - 1) // ranks
        elif isinstance(mixer, CompressedSpec):
            self.latent_layers += 2  # its compressors and residual streams have about as many kernels again
            heads, size, ratio = (
                max(spec.heads // ranks, LATENT_HEAD_TILE),
                mixer.head_dim,
                mixer.ratios[index],
            )
            window = AttentionWork("latent", heads, 2 * size, size * wide, mixer.window)
            self.attention[window] += 1
            if index in mixer.indexed:
                self.attention[window._replace(bound=mixer.top_k * ratio, ratio=ratio)] += 1
                size = mixer.index_dim
                self.attention[AttentionWork("index", mixer.index_heads, size, size * wide, ratio=ratio)] += 1
            elif ratio:
                self.attention[window._replace(bound=None, ratio=ratio)] += 1
        if copied:
            self.matrices[self._kind(f"model.layers.{index}.{spec.names.attention}.o_proj")] += copied
