"""The layer shapes and precisions that compile_check.py compiles, run through `CudaKernels` with no data.

Tensors are on torch's meta device, so sizes can be those of real models.
"""

import itertools
from dataclasses import dataclass, replace

import torch

from pdserve.common.layout import StateLayout
from pdserve.kernels.compressed import Compressor, HyperConnection, PagedRows, Rope
from pdserve.kernels.cuda.attention import latent_expand
from pdserve.kernels.cuda.attention.decode import max_group_size
from pdserve.kernels.cuda.backend import CudaKernels
from pdserve.kernels.cuda.deterministic.backend import DeterministicCudaKernels
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.lora import CudaLora
from pdserve.kernels.dispatch import RowFormat, Senders, SlotRuns, SlotTable, Spread
from pdserve.kernels.interface import (
    Attention,
    Batch,
    Experts,
    GatedNorm,
    Indexer,
    KernelLimits,
    LatentAttention,
    Linear,
    Norm,
    Packing,
    Recurrence,
    SamplingTable,
    StateTables,
)
from pdserve.kernels.lora.interface import LowRank
from pdserve.kernels.routing import Routing

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
INT32, TOKENS = torch.int32, 128

# These have no tiles to choose and need a few KB at most, so their first worst case is enough.
UNTILED = ("._plan_kernel", "._store_kernel", "._merge_kernel", "._route_kernel", "._matvec_kernel")
UNTILED += ("._operand_kernel", "._gate_up_kernel", "._down_kernel")
UNTILED += ("indexer._select_kernel", "lora._group_kernel", "._mean_square_kernel")
UNTILED += ("._rotate_kernel", "._compress_kernel", "._read_kernel", "._write_kernel")


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_linear(dtype, *shape, fp8=False, bias=False):
    rows = shape[:-1]
    return Linear(
        empty(FP8 if fp8 else dtype, *shape),
        empty(dtype, *rows) if bias else None,
        empty(FP32, *rows) if fp8 else None,
    )


def mixed_batch():
    positions, slots = empty(INT32, TOKENS), empty(INT32, TOKENS)
    return Batch(positions, slots, empty(INT32, 257, 512), empty(INT32, 1), 16, empty(INT32, 8, 4), None)


@dataclass(frozen=True)
class GroupedQuery:
    dtype: torch.dtype
    head_dim: int
    group: int = 4
    page: int = 64
    fp8: bool = False
    window: int | None = None
    norms: bool = False
    kv_heads: int = 2
    sinks: bool = False
    soft_cap: float | None = None
    v_norm: bool = False
    images: bool = False
    rounds_queries: bool = False  # to fp8, which only the default backend may

    @property
    def allows_cudnn(self):
        return (
            self.dtype != FP32 and self.head_dim in (16, 32, 64, 128) and not (self.window or self.soft_cap)
        )

    def run(self, kernels):
        CudaKernels.check_supported(self.head_dim, self.page)
        norm = Norm(empty(self.dtype, self.head_dim), 1e-6) if self.norms else None
        cos_sin = empty(FP32, 1024, self.head_dim)
        attention = Attention(
            self.kv_heads * self.group, self.kv_heads, self.head_dim, cos_sin, norm, norm, self.window
        )
        attention.sinks = empty(FP32, attention.heads) if self.sinks else None
        attention.soft_cap, attention.v_norm_eps = self.soft_cap, 1e-6 if self.v_norm else None
        pool = empty(FP8 if self.fp8 else self.dtype, 100, 4, self.kv_heads, 2, self.page, self.head_dim)
        kernels.warm_up(attention, pool[:, 0], self.dtype)
        if self.images:
            batch = mixed_batch()
            batch.cos_sin, batch.lookahead = cos_sin, batch.positions
            kernels.prepare(batch, attention)
            width = (self.group + 2) * self.kv_heads * self.head_dim
            kernels.attend(empty(self.dtype, len(batch.slots), width), attention, pool[:, 0], batch)


@dataclass(frozen=True)
class Latent:
    dtype: torch.dtype
    heads: int
    rank: int = 512
    rope: int = 64
    page: int = 64
    fp8: bool = False
    first_position: int = 0
    allows_cudnn = True

    def run(self, kernels):
        dtype, heads, rank, rope = self.dtype, self.heads, self.rank, self.rope
        CudaKernels.check_supported(rope, self.page)
        CudaKernels.check_latent(rank, rope)
        ups = empty(dtype, heads, 128, rank), empty(dtype, heads, rank, 128)
        attention = LatentAttention(*ups, Norm(empty(dtype, rank), 1e-6), empty(FP32, 1024, rope), 0.1)
        attention.first_position = self.first_position
        pool = empty(FP8 if self.fp8 else dtype, 100, 4, 1, 1, self.page, rank + rope)
        q, compressed = empty(dtype, TOKENS, heads, 128 + rope), empty(dtype, TOKENS, rank + rope)
        kernels.attend_latent(q, compressed, attention, pool[:, 0], mixed_batch())
        kernels.warm_up(attention, pool[:, 0], dtype)


@dataclass(frozen=True)
class LatentExpansion:
    """cuDNN's inputs. It takes only DeepSeek's head sizes, which are not the paged kernels' worst."""

    dtype: torch.dtype
    heads: int = 128

    def run(self, kernels):
        dtype, heads = self.dtype, self.heads
        ups = empty(dtype, heads, 128, 512), empty(dtype, heads, 512, 128)
        attention = LatentAttention(*ups, Norm(empty(dtype, 512), 1e-6), empty(FP32, 1024, 64), 0.1)
        q = empty(dtype, TOKENS, heads, 192)
        latent_expand.rotate_latent_queries(q, attention, 0, q)
        latent_expand.expand(attention, empty(dtype, 100, 1, 1, 64, 576), empty(INT32, 16), 0, 1000, 1024)


@dataclass(frozen=True)
class Sparse:
    dtype: torch.dtype
    heads: int = 128
    rank: int = 512
    rope: int = 64
    index_heads: int = 64
    index_dim: int = 128
    page: int = 64
    fp8: bool = False

    def run(self, kernels):
        dtype, heads, rank, rope, dim = self.dtype, self.heads, self.rank, self.rope, self.index_dim
        CudaKernels.check_indexer(self.index_heads, dim, rope)
        ups, cos_sin = (
            (empty(dtype, heads, 128, rank), empty(dtype, heads, rank, 128)),
            empty(FP32, 1024, rope),
        )
        attention = LatentAttention(*ups, Norm(empty(dtype, rank), 1e-6), cos_sin, 0.1)
        indexer = Indexer(self.index_heads, 2048, empty(FP32, dim), empty(FP32, dim), 1e-6, cos_sin)
        stored, batch = FP8 if self.fp8 else dtype, mixed_batch()
        q, compressed = empty(dtype, TOKENS, heads, 128 + rope), empty(dtype, TOKENS, rank + rope)
        inputs = empty(dtype, TOKENS, self.index_heads * dim), empty(dtype, TOKENS, dim + self.index_heads)
        keys, latents = empty(stored, 100, self.page, dim), empty(stored, 100, 1, 1, self.page, rank + rope)
        selection = kernels.select_tokens(*inputs, indexer, keys, batch, compressed)
        kernels.attend_selected(q, compressed, attention, latents, batch, selection)


@dataclass(frozen=True)
class Compressed:
    """DeepSeek-V4's layer with an indexer, or the one that attends to all of its entries."""

    dtype: torch.dtype
    heads: int = 64
    dim: int = 512
    ratio: int = 4
    page: int = 64
    fp8: bool = False

    def run(self, kernels):
        kernels, dtype, dim, batch = kernels.compressed, self.dtype, self.dim, mixed_batch()

        def paged(width, ratio=1, stored=FP8 if self.fp8 else dtype):
            values = empty(stored, 100, 4096 * self.page).as_strided(
                (100, -(-self.page // ratio), width), (4096 * self.page, width, 1)
            )
            return PagedRows(values, batch.page_table, batch.slots, self.page, ratio)

        streams, hidden = empty(dtype, TOKENS, 4, 8 * dim), empty(dtype, TOKENS, 8 * dim)
        mixing = HyperConnection(empty(FP32, 24, 32 * dim), empty(FP32, 24), empty(FP32, 24), 1e-6, 1e-6, 20)
        kernels.write_streams(streams, hidden, kernels.read_streams(streams, mixing, hidden))
        q, rope = empty(dtype, TOKENS, self.heads, dim), Rope(empty(FP32, 1024, dim // 8), batch.positions)
        window, entries, gain, selection = paged(dim), paged(dim, self.ratio), empty(dtype, dim), None
        series = [paged(2 * dim, stored=dtype)] * (2 if self.ratio == 4 else 1)
        kernels.rotate(q, rope, 1e-6)
        kernels.store_window(hidden, gain, 1e-6, rope, window)
        compressor = Compressor(empty(FP32, len(series), self.ratio, dim), gain, 1e-6)
        kernels.compress(hidden, compressor, rope, series, entries)
        if self.ratio == 4:
            keys = paged(min(dim, 128), 4)
            queries = empty(dtype, TOKENS, self.heads, keys.values.shape[2])
            selection = kernels.select(queries, hidden, batch.positions, keys, 512, hidden)
        kernels.attend(q, empty(FP32, self.heads), batch.positions, window, 128, 0, entries, selection)


@dataclass(frozen=True)
class Recurrent:
    dtype: torch.dtype
    rule: str = "delta"
    key_dim: int = 128
    value_dim: int = 128

    def run(self, kernels):
        dtype, is_delta = self.dtype, self.rule == "delta"
        layout, head = StateLayout(24, 32, 16, self.key_dim, self.value_dim, 3), empty(FP32, 32)
        bias, skip = (None, None) if is_delta else (empty(dtype, layout.channels), head)
        recurrence = Recurrence(
            self.rule, layout, 1, empty(dtype, layout.channels, 4), bias, head, head, skip
        )
        batch, pages = mixed_batch(), empty(INT32, 257, 25)
        batch.states = StateTables(pages, pages, empty(INT32, 257))
        qkv, gates = empty(dtype, TOKENS, layout.channels), empty(dtype, TOKENS, 64 if is_delta else 32)
        kernels.recur(qkv, gates, recurrence, empty(FP32, 100, 1 << 19), batch)


@dataclass(frozen=True)
class Mlp:
    dtype: torch.dtype
    hidden: int = 4096
    inner: int = 14336
    fp8: bool = False
    bias: bool = False
    activation: str = "silu"

    def run(self, kernels):
        """A layer's first use launches its kernels for every number of tokens."""
        x, norm = empty(self.dtype, 1, self.hidden), Norm(empty(self.dtype, self.hidden), 1e-6)
        up, down = (
            make_linear(self.dtype, *shape, fp8=self.fp8, bias=self.bias)
            for shape in ((self.inner, self.hidden), (self.hidden, self.inner))
        )
        gate_up = kernels.join_gate_up(None if self.activation == "relu2" else up, up)
        for only_for in down, None:
            kernels.linear_add(
                kernels.norm_gated_linear(x, norm, gate_up, self.activation, only_for), down, x
            )


@dataclass(frozen=True)
class OutputGates:
    dtype: torch.dtype
    group: int = 128
    gate_first: bool = False

    def run(self, kernels):
        width = 8 * self.group
        x, gate = empty(self.dtype, TOKENS, width), empty(self.dtype, TOKENS, 3 * width)[:, :width]
        kernels.gated_norm(x, gate, GatedNorm(empty(self.dtype, width), 1e-6, self.group, self.gate_first))
        kernels.sigmoid_gate(x, gate)


@dataclass(frozen=True)
class Adapters:
    dtype: torch.dtype
    sections: int = 2

    def run(self, kernels):
        x, lora = empty(self.dtype, TOKENS, 4096), CudaLora(Gpu.of(torch.device("meta")), 8)
        a, b = empty(self.dtype, 8, 4, 16 * self.sections, 4096), empty(self.dtype, 8, 4, 4096, 16)
        weights = LowRank(a, b, empty(torch.int8, 4096), empty(INT32, 9))
        groups = lora.group(empty(INT32, TOKENS), empty(INT32, 257))
        lora.add(x, weights, groups, x, "silu" if self.sections == 2 else None)


@dataclass(frozen=True)
class Moe:
    dtype: torch.dtype
    fp8: bool = False
    hidden: int = 2048
    inner: int = 768
    grouped: bool = False  # DeepSeek-V3's routing
    clamped: bool = False  # gpt-oss's biases and SwiGLU
    gelu: bool = False  # with Gemma 4's output scales

    def run(self, kernels):
        routing = Routing(256, 8, True, 2.5, 8, 4, biased=True) if self.grouped else Routing(128, 8, True)
        count, x = routing.experts, empty(self.dtype, TOKENS, self.hidden)
        gate_up = make_linear(self.dtype, count, 2 * self.inner, self.hidden, fp8=self.fp8, bias=self.clamped)
        down = make_linear(self.dtype, count, self.hidden, self.inner, fp8=self.fp8, bias=self.clamped)
        router, bias = empty(self.dtype, count, self.hidden), empty(FP32, count) if self.grouped else None
        options = {"router_bias": empty(FP32, count), "swiglu_limit": 7.0} if self.clamped else {}
        options |= {"activation": "gelu", "output_scales": empty(FP32, count)} if self.gelu else {}
        kernels.experts_add(x, Experts(routing, router, bias, range(count), gate_up, down, **options), x)


@dataclass(frozen=True)
class Dispatched:
    """The kernels around an all-to-all, at DeepSeek-V3's width."""

    is_fp8: bool

    def run(self, kernels):
        ops, spread, form = kernels.dispatch, Spread(72, 1, 4), RowFormat(7168, BF16, self.is_fp8, 8)
        x, starts, rows = empty(BF16, 2, 7168), empty(torch.int32, 72), empty(torch.uint8, 144, form.nbytes)
        matrices = make_linear(BF16, 4, 64, 7168), make_linear(BF16, 4, 7168, 32)
        experts = Experts(Routing(256, 8, True), empty(BF16, 256, 7168), None, range(4), *matrices)
        table = SlotTable(empty(torch.int32, 256, 33), empty(torch.int32, 256), empty(torch.int64, 256))
        routes = ops.route(ops.choose(x, experts), empty(torch.bool, 2), table, spread, Senders(0, 1, 0))
        ops.pack(x, routes, spread, starts, 2, form, rows)
        ops.compute(rows, form, experts, 576, 16, replies := empty(BF16, 144, 7168))
        ops.combine(replies, routes, spread, starts, x)
        values, scales = empty(FP8 if self.is_fp8 else BF16, 4, 144, 7168), empty(FP32, 4, 56, 144).mT
        runs = SlotRuns(values, scales if self.is_fp8 else None, empty(torch.int32, 4))
        ops.compute_runs(runs, experts, 576, 16)


@dataclass(frozen=True)
class Packed:
    """A linear layer and a layer of experts, with packed weights."""

    packing: Packing
    scale_dtype: torch.dtype
    width: int = 256
    zero_points: bool = False
    dtype: torch.dtype = BF16

    def linear(self, *rows):
        is_fp8, groups = self.packing.element == "fp8", -(-self.width // self.packing.group)
        return Linear(
            empty(FP8, *rows, self.width) if is_fp8 else empty(torch.uint8, *rows, self.width // 2),
            packing=self.packing,
            group_scale=empty(self.scale_dtype, *rows, groups),
            zero_point=empty(torch.uint8, *rows, groups) if self.zero_points else None,
        )

    def run(self, kernels):
        x, router = empty(self.dtype, 1, self.width), empty(self.dtype, 8, self.width)
        kernels.linear_add(x, self.linear(self.width), x)
        matrices = self.linear(8, 2 * self.width), self.linear(8, self.width)
        kernels.experts_add(x, Experts(Routing(8, 2, True), router, None, range(8), *matrices), x)


@dataclass(frozen=True)
class Deterministic:
    """Another case, as --enable-deterministic-inference runs it."""

    case: object

    def run(self, _):
        kernels = DeterministicCudaKernels(KernelLimits(1024, 256, 2048), torch.device("meta"))
        kernels.token_ops.mean_square(empty(BF16, TOKENS, 6144))
        self.case.run(kernels)


BLOCK_FP8 = Packed(Packing("fp8", 128), FP32)
MXFP4 = Packed(Packing("fp4", 32), torch.uint8, width=2880)
NVFP4 = Packed(Packing("fp4", 16), FP8)
INT4 = Packed(Packing("int4", 32), FP16, zero_points=True)


@dataclass(frozen=True)
class Sampler:
    dtype: torch.dtype
    vocab: int = 262144

    def run(self, kernels):
        table = SamplingTable(*(empty(dtype, 257) for dtype in (FP32, INT32, FP32, FP32, torch.int64)))
        kernels.sample(empty(self.dtype, 8, self.vocab), empty(INT32, 8), empty(INT32, 8), table)


def small_cases(gpu):
    """Every kernel at sizes that compile quickly, with fp8 where the card has it. These go through ptxas.

    What fails that late is an instruction that a card lacks, which depends on types and not on sizes.
    """
    fp8 = gpu.has_fp8
    return [
        GroupedQuery(BF16, 32, fp8=fp8, norms=True),
        Latent(BF16, heads=16, rank=32, fp8=fp8),
        *([Sparse(BF16, 16, 32, 16, 16, 32, fp8=fp8)] if gpu.capability in ((8, 0), (9, 0)) else []),
        *([Compressed(BF16, 16, 32, fp8=fp8), Dispatched(fp8)] if gpu.is_hopper else []),
        *([Latent(BF16, heads=16), Sparse(BF16, heads=16)] if gpu.is_hopper else []),  # Gluon's one size
        *([GroupedQuery(BF16, 64), Recurrent(BF16, value_dim=64)] if gpu.is_hopper else []),  # and its least
        *{(8, 0): [NVFP4], (9, 0): [BLOCK_FP8, NVFP4], (10, 0): [INT4]}.get(gpu.capability, []),
        *([Recurrent(BF16, key_dim=16, value_dim=64)] if gpu.capability in ((8, 0), (9, 0)) else []),
        Mlp(BF16, hidden=256, inner=256, fp8=True, bias=True),
        Mlp(BF16, hidden=256, inner=256),
        Moe(BF16, fp8=fp8, hidden=256, inner=256, grouped=True),
        Mlp(BF16, hidden=256, inner=256, activation="relu2"),
        OutputGates(BF16),
        *([Adapters(BF16)] if gpu.capability in ((8, 0), (9, 0)) else []),
        Sampler(BF16, vocab=1000),
        *([Deterministic(Mlp(BF16, hidden=256, inner=256, bias=True))] if gpu.is_hopper else []),
    ]


def option_cases():
    """The compile-time options that only some families use, at their sizes."""
    return [
        GroupedQuery(BF16, 64, group=8, window=128, sinks=True),  # gpt-oss
        Recurrent(FP32, "mamba2", value_dim=64),  # Nemotron-H
        Moe(BF16, hidden=2880, inner=2880, clamped=True),
        MXFP4,
        GroupedQuery(BF16, 256, group=2, window=4096, soft_cap=50.0),  # Gemma 2
        GroupedQuery(BF16, 256, group=2, window=1024, norms=True, images=True),  # Gemma 3
        GroupedQuery(BF16, 96, norms=True, v_norm=True),  # a padded head
        Moe(BF16, hidden=2816, inner=704, gelu=True),  # Gemma 4
        Mlp(BF16, hidden=2304, inner=9216, activation="gelu"),
    ]


def worst_cases(gpu):
    """The largest sizes that each choice of tile can meet. Shared memory grows with every one of them.

    float16 takes the same room as bfloat16. Pages of 16 and 64 load keys differently; larger ones as 64 does.
    """

    def widest(dtype, head_dim, **options):
        return GroupedQuery(dtype, head_dim, max_group_size(gpu, head_dim, dtype), **options)

    return [
        widest(BF16, 512, norms=True, v_norm=True),
        widest(FP32, 512),
        widest(BF16, 256, norms=True),
        widest(BF16, 128, norms=True),
        widest(FP16, 128, page=16, window=1000),
        widest(BF16, 128, fp8=True, rounds_queries=True),
        widest(FP32, 128),
        widest(FP32, 256, norms=True),
        widest(FP32, 256, fp8=True),
        *(Latent(dtype, heads=128, rope=256) for dtype in (BF16, FP32)),
        Latent(BF16, heads=128, rope=256, fp8=True),
        Latent(BF16, heads=128, first_position=1),
        LatentExpansion(BF16),
        *([Sparse(BF16)] if gpu.capability in ((8, 0), (8, 9), (9, 0), (10, 0)) else []),
        *([Compressed(BF16)] if gpu.capability in ((8, 9), (9, 0)) else []),
        *([replace(BLOCK_FP8, width=7168)] if gpu.capability == (8, 9) else []),  # tiles are alike on all
        # The other cards have 8.9's tiles and no less memory. Mamba2 needs less than the delta rule.
        *([Recurrent(BF16)] if gpu.capability in ((8, 9), (9, 0), (10, 0)) else []),
        Mlp(BF16, hidden=16384, inner=53248),  # Llama-3.1-405B
        *([Mlp(BF16, hidden=16384, inner=53248, fp8=True)] if gpu.has_fp8 else []),  # otherwise as packed
        *([INT4] if gpu.is_hopper else []),
        Moe(BF16),
        *([Dispatched(gpu.has_fp8)] if gpu.capability in ((8, 6), (9, 0)) else []),  # it has no tiles
        Moe(FP32, fp8=gpu.has_fp8),
        Mlp(BF16, hidden=16384, inner=53248, activation="relu2"),
        OutputGates(FP32, group=2048, gate_first=True),  # Nemotron-H-56B
        *([Adapters(BF16, sections=3)] if gpu.capability in ((8, 9), (10, 0)) else []),
        Sampler(FP32),
        *([Deterministic(Mlp(BF16))] if gpu.capability in ((8, 9), (9, 0)) else []),
        *([Deterministic(GroupedQuery(BF16, 128, sinks=True, images=True))] if gpu.is_hopper else []),
    ]


def all_cases(gpu):
    """A sweep, to confirm after a change of tiles or of Triton that `worst_cases` are still the worst."""
    for dtype, fp8 in itertools.product((BF16, FP16, FP32), (False, True)):
        for head_dim, page in itertools.product(
            (16, 32, 64, 80, 120, 128, 192, 256, 320, 512), (16, 32, 64, 256)
        ):
            yield GroupedQuery(dtype, head_dim, 1, page, fp8, kv_heads=64)
            yield GroupedQuery(dtype, head_dim, max_group_size(gpu, head_dim, dtype), page, fp8, 1000, True)
        for heads, rank, rope, page in itertools.product((16, 128), (16, 128, 512), (16, 64, 256), (16, 64)):
            yield Latent(dtype, heads, rank, rope, page, fp8)
        for hidden, inner in ((576, 1536), (2048, 6144), (4096, 14336), (16384, 53248)):
            yield from (Mlp(dtype, hidden, inner, fp8, bias) for bias in (False, True))
        yield from (Moe(dtype, fp8), Moe(dtype, fp8, 7168, 2048, grouped=True), Moe(dtype, fp8, 2048, 1400))
        yield from (Recurrent(dtype, rule, size, size) for rule in ("delta", "mamba2") for size in (16, 128))
        yield from (Sparse(dtype, heads, page=page, fp8=fp8) for heads in (8, 128) for page in (16, 64))
        yield from (Compressed(dtype, heads, ratio=ratio, fp8=fp8) for heads in (8, 64) for ratio in (4, 128))
        yield Sampler(dtype)
