"""The operations that a model is built from. Each is coarse enough for a backend to fuse its steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from pdserve.common.layout import StateLayout
from pdserve.kernels.compressed import CompressedKernels
from pdserve.kernels.dispatch import DispatchKernels
from pdserve.kernels.routing import Activation, RecurrenceRule, Routing
from pdserve.kernels.token_ops import TokenOps


class Packing(NamedTuple):
    """Weights that have a scale for each group of adjacent inputs."""

    element: Literal["fp8", "fp4", "int4"]  # e4m3; or e2m1 or 0 to 15, two in a uint8 with the first one low
    group: int  # a row's last group may be shorter


@dataclass
class Linear:
    """A projection. Each tensor has one row for each output, so its methods work in every format."""

    weight: Tensor  # [out, in]; the activations' dtype, float8_e4m3fn with `scale`, or as `packing` says
    bias: Tensor | None = None
    scale: Tensor | None = None  # [out] float32; without `packing`, activations are quantised per token
    _: KW_ONLY
    packing: Packing | None = None
    group_scale: Tensor | None = None  # [out, group]: floating-point, or uint8 for 2 ** (value - 127)
    zero_point: Tensor | None = None  # [out, group] uint8, subtracted from int4 weights; None is 8
    # [out, 3] float32, only while a model with adapters is built: a stored projection, its row, and a factor.
    origins: Tensor | None = None
    block_rows: int = 1  # each aligned run of so many rows has the same group scales...
    is_interleaved: bool = False  # ...or, if two projections' rows alternate, those of each projection have

    def __post_init__(self) -> None:
        # In memory a group's values for all outputs are adjacent, because a kernel reads them together.
        for name in ("group_scale", "zero_point"):
            if (each := getattr(self, name)) is not None and each.stride(-2) != 1:
                setattr(self, name, each.mT.contiguous().mT)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def is_quantized(self) -> bool:
        return self.packing is not None or self.scale is not None

    @property
    def precision(self) -> tuple[object, ...]:
        """Projections can be joined only if this is equal."""
        return self.packing, *((name, each.dtype) for name, each in self.tensors.items() if name != "bias")

    def map(self, change: Callable[[Tensor], Tensor]) -> "Linear":
        """With the same change made to the leading axes of each tensor."""
        changed: dict[str, Any] = {name: change(each) for name, each in self.tensors.items()}
        return Linear(**changed, packing=self.packing)

    def rows(self, index: Tensor | slice) -> "Linear":
        """The projection that has only these outputs, in this order."""
        return self.map(lambda tensor: tensor[index])

    @staticmethod
    def join(parts: Sequence["Linear"], join: Callable[[list[Tensor]], Tensor] = torch.cat) -> "Linear":
        """One projection with the outputs of all, side by side unless `join` arranges them otherwise."""
        tensors: dict[str, Any] = {
            name: join([getattr(part, name) for part in parts]) for name in parts[0].tensors
        }
        return Linear(
            **tensors,
            packing=parts[0].packing,
            block_rows=math.gcd(*(part.block_rows for part in parts)),
            is_interleaved=join not in (torch.cat, torch.stack) or any(part.is_interleaved for part in parts),
        )


@dataclass
class Norm:
    """RMS normalisation."""

    weight: Tensor  # the activations' dtype, or float32
    eps: float


@dataclass
class GatedNorm:
    """RMS normalisation of each group of consecutive columns, and a factor of silu(gate)."""

    weight: Tensor  # [column]
    eps: float
    group: int  # its columns
    gate_first: bool  # the gate is applied before the norm, as in Mamba2, and not after it


@dataclass
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    cos_sin: Tensor  # [position, head_dim] float32: cosines, then sines; pairs are (i, i + head_dim / 2)
    q_norm: Norm | None = None  # applied to each head, before RoPE
    k_norm: Norm | None = None
    window: int | None = None  # sliding window size, counting the token itself
    first_position: int = 0  # earlier keys are masked, except a token's own; decode-only batches
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    soft_cap: float | None = None  # a scaled score s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # [head] float32: one more score in each softmax, whose value is zero
    v_norm_eps: float | None = None  # selects an RMS norm of each head's values, with no weight
    rope_by_row: bool = False  # `cos_sin` has a row for each token of the batch, and not for each position

    def in_batch(self, batch: "Batch") -> "Attention":
        """With the batch's own angles, if it has any."""
        return self if batch.cos_sin is None else replace(self, cos_sin=batch.cos_sin, rope_by_row=True)

    @property
    def softmax_scale(self) -> float:
        return self.scale or 1 / math.sqrt(self.head_dim)


@dataclass
class LatentAttention:
    """Multi-head latent attention (MLA). The cache holds, per token, a latent of `rank` and a RoPE key."""

    key_up: Tensor  # [head, key dim, rank]
    value_up: Tensor  # [head, rank, value dim]
    norm: Norm  # of the latent
    cos_sin: Tensor  # as in Attention, for the RoPE part
    scale: float
    first_position: int = 0  # as in Attention

    @property
    def heads(self) -> int:
        return self.key_up.shape[0]

    @property
    def head_dim(self) -> int:
        """Of a query, with its RoPE part."""
        return self.key_up.shape[1] + self.cos_sin.shape[1]


@dataclass
class Indexer:
    """Scores a token's context: the sum over heads of weight * relu(query . key). All heads share one key."""

    heads: int
    top_k: int
    key_gain: Tensor  # [dim] float32: this, the bias and eps are the key's layer norm
    key_bias: Tensor
    eps: float
    cos_sin: Tensor  # as in Attention, for the first dimensions of queries and keys; the rest do not turn
    first_position: int = 0  # as in Attention

    @property
    def head_dim(self) -> int:
        return len(self.key_gain)


@dataclass
class Recurrence:
    """A recurrent layer: a causal convolution of each channel, SiLU, and then a matrix S for each head.

    A token has a gate a for each head, which gives the step dt = softplus(a + step_bias). S first decays by
    exp(dt * decay_rate). Then the rule adds to it, and the output is S q.

    - Gated DeltaNet has a second gate b. With k of length 1 and q of length 1 / sqrt(key dim), it adds
      sigmoid(b) * outer(v - S k, k).
    - Mamba2, whose C, B and x are q, k and v here, adds dt * outer(v, k). Its output gains skip * v.
    """

    rule: RecurrenceRule
    layout: StateLayout  # of this rank
    layer: int  # its index in the layout
    conv_weight: Tensor  # [channel, taps + 1]; the last column is for the token itself
    conv_bias: Tensor | None
    decay_rate: Tensor  # [head] float32, negative
    step_bias: Tensor  # [head] float32
    skip: Tensor | None = None  # [head] float32


@dataclass
class StateTables:
    """Where each slot's recurrent state is: the pages, in order, that hold the floats of a `StateLayout`."""

    live: Tensor  # [slot, page index]
    snapshot: Tensor  # likewise, for a copy of the state as it is after `snapshot_at` tokens
    snapshot_at: Tensor  # [slot]; 0 for none


@dataclass
class Experts:
    routing: Routing
    router: Tensor  # [expert, hidden]
    bias: Tensor | None  # [expert] float32; added to the scores, only to choose the experts
    local: range  # ids of this rank's experts, or with dispatch of its slots; other ranks compute the rest
    # With a leading axis for the expert.
    gate_up: Linear
    down: Linear
    _: KW_ONLY
    router_bias: Tensor | None = None  # [expert] float32; added to the router's logits
    # The gate is at most this limit, and `up` at most this far from zero. Unless the activation is
    # "clamped_silu", it also selects gpt-oss's SwiGLU: gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1).
    swiglu_limit: float | None = None
    activation: Activation = "silu"
    output_scales: Tensor | None = None  # [expert] float32; multiplies a chosen expert's weight
    # [token, top_k] int32: this step's choices, which the router then only weighs. An id may be repeated.
    fixed_ids: Tensor | None = None


class Chunk(NamedTuple):
    """A prefill chunk: consecutive tokens of one sequence."""

    offset: int  # of its first token in the batch
    length: int
    slot: int
    position: int  # of its first token in the sequence, which is also the length of its context


class ImageRows(NamedTuple):
    """What images give the tokens of a batch. Each tensor has a row for each token."""

    is_image: Tensor  # [tokens, 1] bool
    features: Tensor  # [tokens, depth, hidden]: its embedding, then what is added after each first layer
    rope_offsets: Tensor  # [tokens, 3]: added to its position, on each axis of multi-axis rope
    lookahead: Tensor  # [tokens]: the tokens that follow it in its image, if they attend both ways

    def rows(self, start: int, stop: int) -> "ImageRows":
        return ImageRows(*(each[start:stop] for each in self))


@dataclass
class Batch:
    """One step's tokens: decode tokens first, then prefill chunks, then padding.

    All tensors are int32 on the device. Under a CUDA graph their sizes are fixed and their contents
    change, so kernels read counts from them. A padding token has position 0 and a slot whose pages
    are all the scratch page; its results are ignored, and it may also lie between chunks.
    No two rows share a page that either writes.
    """

    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: rows of the page table
    page_table: Tensor  # [slot, page index]
    num_decodes: Tensor  # [1]
    max_decodes: int  # a bound on num_decodes; 0 if there can be none
    chunks: Tensor  # [n, 4] as in Chunk; unused rows come last and have length 0; n is 0 for pure decode
    host_chunks: list[Chunk] | None  # the same chunks, or None under a graph
    plan: Any = None  # attention metadata, built once for all layers by `Kernels.prepare`
    window_tables: Sequence[Tensor] = ()  # the page tables of the cache groups after the first
    states: StateTables | None = None
    is_tentative: bool = False  # its tokens include drafts, so recurrent state is read but not advanced
    repeats_round: bool = False  # its chunks are the starts of those in the last tentative batch
    max_chunk_length: int | None = None  # a bound, where one is known under a graph too
    # For the model: the only rows whose last hidden states will be read. Each is a decode, or ends a chunk.
    output_rows: Tensor | None = None
    images: ImageRows | None = None  # for the model; kernels read only the next two
    cos_sin: Tensor | None = None  # [tokens, head_dim]: replaces the angles of each token's position
    # [tokens]: a token of a chunk also attends to so many later ones. They are in that chunk, and the last
    # of them is never before that of an earlier token.
    lookahead: Tensor | None = None
    # Built by a step's first recurrent layer, for the others. `replace` does not copy it.
    state_plan: Any = field(default=None, init=False)

    def as_decodes(self, rows: Tensor) -> "Batch":
        """Some rows as a batch of their own, for attention once the KV of the others is in the cache."""
        return Batch(
            self.positions.index_select(0, rows),
            self.slots.index_select(0, rows),
            self.page_table,
            rows.new_full((1,), len(rows)),
            len(rows),
            self.chunks[:0],
            [],
            cos_sin=None if self.cos_sin is None else self.cos_sin.index_select(0, rows),
        )


@dataclass
class SamplingTable:
    """Sampling settings by slot."""

    temperature: Tensor  # float32; 0 is greedy, and takes the lowest id among equals
    top_k: Tensor  # int32; 0 is off
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    seed: Tensor  # int64


@dataclass(frozen=True)
class KernelLimits:
    """The largest step, known at start-up so that nothing compiles or grows while serving."""

    max_tokens: int
    max_sequences: int
    context_length: int
    prefill_attention: str = "auto"
    is_deterministic: bool = False  # a token's results must not depend on the rest of its step
    has_lookahead: bool = False  # an image's tokens attend to later ones: see `Batch.lookahead`


class Kernels(Protocol):
    @property
    def compressed(self) -> CompressedKernels: ...

    @property
    def dispatch(self) -> DispatchKernels: ...

    @property
    def token_ops(self) -> TokenOps: ...

    def norm_linear(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        """linear(norm(x)), for x of [tokens, hidden]. None is for an x that is normalised already."""

    def norm_gated_linear(
        self,
        x: Tensor,
        norm: Norm,
        gate_up: Linear,
        activation: Activation = "silu",
        down: Linear | None = None,
    ) -> Tensor:
        """activation(gate(norm(x))) * up(norm(x)), for a weight prepared by `join_gate_up`.

        For "relu2", which has no gate, it is relu(up(norm(x))) squared.
        With `down`, the result is only for the next `linear_add`, of that layer, and may be quantised for it.
        """

    def join_gate_up(self, gate: Linear | None, up: Linear) -> Linear:
        """Both projections as one, with rows in the order that this backend needs."""

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        """residual += linear(x), in place."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def gated_norm(self, x: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
        """For x and a gate of [tokens, columns]. The gate's rows may be strided."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """x * sigmoid(gate), for tensors as in `gated_norm`."""

    @property
    def expert_tally(self) -> Tensor:
        """int64 [2]: the experts that `experts_add` has read so far, and its calls."""

    def experts_add(
        self, x: Tensor, experts: Experts, residual: Tensor, router_input: Tensor | None = None
    ) -> None:
        """residual += the weighted sum of each token's chosen experts, counting only this rank's experts.

        The router reads `x` too, unless it has an input of its own.
        """

    def attend_latent(
        self, q: Tensor, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Like `attend`, for q of [tokens, head, key dim + RoPE dim]; it needs no `prepare`.

        `compressed` is [tokens, rank + RoPE dim], and `cache` [page, 1, 1, token, rank + RoPE dim].
        """

    def store_latent(
        self, compressed: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch
    ) -> None:
        """Only the KV write of `attend_latent`. May overwrite `compressed`."""

    def select_tokens(
        self,
        q: Tensor,
        key_weights: Tensor,
        indexer: Indexer,
        cache: Tensor,
        batch: Batch,
        marked: Tensor,
    ) -> Tensor:
        """Store each token's index key, and select the `top_k` best tokens up to it; of equals, the earliest.

        `q` is [tokens, heads * dim] and `cache` [page, token, dim]. A row of `key_weights` has the token's
        key, and then its weight for each head.
        The result is int32 [tokens, top_k]: page * page size + offset of each selected token, in any order,
        and then -1. A token whose inputs are not finite gets a NaN in its row of `marked`.
        """

    def store_index_keys(self, key_weights: Tensor, indexer: Indexer, cache: Tensor, batch: Batch) -> None:
        """Only the write of `select_tokens`."""

    def attend_selected(
        self,
        q: Tensor,
        compressed: Tensor,
        attention: LatentAttention,
        cache: Tensor,
        batch: Batch,
        selection: Tensor,
    ) -> Tensor:
        """Like `attend_latent`, but each token attends only to its row of the result of `select_tokens`."""

    def prepare(self, batch: Batch, attention: Attention) -> None:
        """Called once a step before the first layer, inside the graph if there is one."""

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> Tensor:
        """Norm and rotate q and k, store k and v, and attend causally. May overwrite the q of `qkv`.

        `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim] and the result [tokens, heads * head_dim].
        `cache` is one layer's strided view of the pool, [page, kv_head, k|v, token, dim], in the
        activations' dtype or in float8_e4m3fn (unscaled, saturating). Only finite values are stored,
        so stale data in a reused page cannot harm another request. A page that the sequence does not
        have, such as one left in its table beyond its end or behind its window, may hold any bytes. A token
        whose own q, k or v is not finite gets a NaN in its output.
        """

    def store(self, kv: Tensor, attention: Attention, cache: Tensor, batch: Batch) -> None:
        """Only the KV write of `attend`, from its input with or without queries. It needs no `prepare`."""

    def recur(self, qkv: Tensor, gates: Tensor, recurrence: Recurrence, pool: Tensor, batch: Batch) -> Tensor:
        """Advance each sequence's state over its tokens, and return their outputs. No input is changed.

        `qkv` is [tokens, channels], `gates` [tokens, heads] of a and then any of b, and the result
        [tokens, heads * value dim]. The rows of the inputs may be strided. `pool` is [page, float32].

        A sequence at position 0 starts from zeros, whatever its pages hold. One that reaches its slot's
        `snapshot_at` also stores the state of that moment in the snapshot's pages. Tokens outside the decodes
        and the chunks, and those of a slot whose first page is the scratch page, store nothing and give 0.
        """

    def sample(self, logits: Tensor, slots: Tensor, positions: Tensor, table: SamplingTable) -> Tensor:
        """int32 [2, rows]: each row's token, and 1 where its logits have a NaN, +inf or only -inf.

        The token is inside the vocabulary even then. `logits` stays unchanged.

        Temperature, then top-k, then top-p of what is left, then min-p; tokens tied at a cutoff are all
        kept. Sampling is Gumbel-max, with noise that depends only on (seed, position, token).
        """

    def warm_up(self, attention: Attention | LatentAttention, cache: Tensor, dtype: torch.dtype) -> None:
        """Compile the attention kernels and cuDNN plans that the runner's warm-up steps would miss."""
