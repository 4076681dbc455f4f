"""One rank's step times, without collectives, in the form of a measured profile's.

Each kernel takes about the longer of reading its bytes and doing its arithmetic, at the share of the card's
peak that such kernels have reached on an H100. Each layer adds a fixed time.
"""

import math
from collections.abc import Callable, Sequence

from pdserve.sim.estimate.cards import GpuCard
from pdserve.sim.estimate.efficiency import Efficiency
from pdserve.sim.estimate.work import AttentionWork, RankWork, WeightKind
from pdserve.sim.profile import Bounded, Curve, StepModel

# The sizes of the engine's CUDA graphs, and then some beyond them.
ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 32))
GRAPH_TOKENS = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
TOKENS = (*GRAPH_TOKENS, 1040, 1536, 2048, 3072, 4096, 6144, 8192, 16384, 32768)
LENGTHS = (1, 16, 64, 256, 512, 1023, 1024, 4096)
TILE = 64  # a matrix product or a chunk's attention does at least this many tokens' arithmetic
EXPERT_TILE = 32  # the mean padding of each expert's tokens
LONG_CHUNK = 1024  # tokens; a shorter one attends to the pages, and to latents as they are cached
TYPICAL_CHUNK = 2048
STATE_PASSES = 1.25  # a decode reads its recurrent state, and writes it every fourth token
EXPERT_IMBALANCE = 1.15  # the busiest rank's tokens over the mean: what expert balancing aims for


def curve(sizes: Sequence[int], cost: Callable[[int], float]) -> Curve:
    return Curve(list(sizes), [cost(size) for size in sizes])


class RankEstimate:
    """Times are in milliseconds, and tokens are those of one attention set unless a name says otherwise."""

    def __init__(
        self, work: RankWork, card: GpuCard, efficiency: Efficiency, pads_dispatch: bool = True
    ) -> None:
        self._pads_dispatch = pads_dispatch
        self._work, self._card, self._of = work, card, efficiency
        self._bytes_a_ms, self._flops_a_ms = card.memory_tb_s * 1e9, card.bf16_tflops * 1e9
        # Dispatch to experts has exact sizes in a step with chunks, so only decodes run in graphs.
        self._graph_tokens = 1 if work.parallel.dispatches else GRAPH_TOKENS[-1]
        # Outside a graph, the last layer runs only for the tokens that sample.
        self._unpruned = 1 if work.parallel.dispatches else 1 - 1 / work.spec.layers

    def steps(self) -> StepModel:
        of, work = self._of, self._work
        state_ms = STATE_PASSES * work.state_bytes / (self._bytes_a_ms * of.update_state)
        row_ms = state_ms + (self._head(256) - self._head(1)) / 255
        decode_ns = self._key_ns(1)
        return StepModel(
            graph_tokens=self._graph_tokens,
            decode_ms=curve(
                ROWS,
                lambda rows: self._layers(rows, self._pads_dispatch) + self._head(rows) + rows * state_ms,
            ),
            decode_key_ns=Curve([1], [decode_ns]),
            mixed_ms=curve(TOKENS, self._mixed),
            graph_key_ns=curve(LENGTHS, self._key_ns),
            eager_key_ns=curve(LENGTHS, lambda length: self._unpruned * self._key_ns(length, is_eager=True)),
            mixed_key_ns=decode_ns,
            mixed_row_us=row_ms * 1000,
            mixed_chunk_us=state_ms * 1000,
            bounded=[
                Bounded(bound, self._share(bound, 1), self._share(bound, TYPICAL_CHUNK))
                for bound in sorted({each.bound for each in work.attention if each.bound})
            ],
            launch_ms=self._launching(),
        )

    def experts(self, all_tokens: float, of_busiest_rank: bool = False) -> float:
        """The routed experts' part of a step, from the tokens of all attention sets."""
        work, of, parallel = self._work, self._of, self._work.parallel
        if not work.spec.experts:
            return 0.0
        routing, halves = work.spec.experts.routing, self._halves(all_tokens / parallel.attn_dp_size)
        tokens, local = all_tokens / halves, work.local_experts
        chance = min(1.0, routing.top_k / (local * parallel.ep_size))  # that a token chooses a given expert
        busy = 1 - (1 - chance) ** (1 + max(0, tokens - 1) * of.routing_spread)
        touched, routed = local * busy, tokens * chance * local
        if of_busiest_rank and parallel.ep_size > 1:  # the largest of several binomial counts
            touched = min(local, touched + math.sqrt(2 * math.log(parallel.ep_size) * touched * (1 - busy)))
            routed *= EXPERT_IMBALANCE
        moved = routed * work.spec.hidden * work.model.value_bytes * of.expert_passes / self._bytes_a_ms
        total = 0.0
        for kind, layers in work.expert_layers.items():
            read, multiply = self._rates(kind)
            reading = touched * work.expert_parameters * kind.bytes_each / read
            arithmetic = 2 * (routed + touched * EXPERT_TILE) * work.expert_parameters / multiply
            arithmetic /= 1 if kind.arithmetic == "4bit" else of.experts  # 4 bits were timed in experts
            total += layers * (self._together(reading, arithmetic) + moved)
        return total * halves

    def verifying_factor(self, tokens: int) -> float:
        """How much longer a row's attention takes with this many tokens than with one."""
        return self._key_ns(tokens, tile=1) / self._key_ns(1)

    def _together(self, reading: float, arithmetic: float) -> float:
        order = self._of.overlap
        return float((reading**order + arithmetic**order) ** (1 / order))

    def _rates(self, kind: WeightKind) -> tuple[float, float]:
        """Bytes and operations a millisecond. A card without fp8 dequantises it, as it does 4 bits."""
        of, fp8 = self._of, (self._card.fp8_tflops or 0) * 1e9
        unpacking = self._flops_a_ms * of.matmul_4bit
        read, multiply = {
            "16bit": (of.read_weights, self._flops_a_ms * of.matmul),
            "fp8": (of.read_fp8, fp8 * of.matmul_fp8 or unpacking),
            "block fp8": (of.read_block_fp8, fp8 * of.matmul_block_fp8 or unpacking),
            "4bit": (of.read_4bit, unpacking),
        }[kind.arithmetic]
        return self._bytes_a_ms * read, multiply

    def _matrix(self, kind: WeightKind, parameters: float, tokens: float) -> float:
        read, multiply = self._rates(kind)
        tile = TILE if tokens <= TILE else 2 * TILE
        padded = math.ceil(tokens / tile) * tile if tokens > TILE / 4 else tokens
        return self._together(parameters * kind.bytes_each / read, 2 * padded * parameters / multiply)

    def _head(self, rows: int) -> float:
        work = self._work
        sampling = 2 * rows * work.spec.vocab_size * work.model.value_bytes / self._bytes_a_ms
        return self._matrix(WeightKind("16bit", work.model.value_bytes), work.head, rows) + sampling

    def _halves(self, tokens: float) -> int:
        """Two-batch overlap runs each half of a step on its own, so weights are read twice."""
        return 2 if self._work.parallel.enable_two_batch_overlap and tokens > 1 else 1

    def _layers(self, tokens: int, is_padded: bool = False) -> float:
        work, of, spec, halves = self._work, self._of, self._work.spec, self._halves(tokens)
        fixed_us = (
            work.blocks / 2 * (of.layer_us + of.batch_layer_us * (tokens > 1))
            + work.expert_layers.total() * of.experts_layer_us
            + work.latent_layers * of.latent_layer_us
            + work.recurrent_layers * of.recurrent_layer_us
        )
        matrices = sum(self._matrix(kind, count, tokens / halves) for kind, count in work.matrices.items())
        values = work.blocks / 2 * spec.hidden * of.hidden_passes + of.head_passes * sum(
            layers * each.heads * (each.expanded_dims or each.dims) / 2 / each.ratio
            for each, layers in work.attention.items()
        )
        moving = tokens * values * work.model.value_bytes / self._bytes_a_ms
        experts = self.experts(tokens * work.parallel.attn_dp_size)
        if work.parallel.dispatches:
            fixed_us += work.expert_layers.total() * of.dispatch_layer_us
            rows = tokens / work.parallel.attn_tp * work.parallel.tp_size * (1 if is_padded else work.reach)
            size = work.expert_layers.total() * rows * spec.hidden * work.model.value_bytes
            moving += size * of.dispatch_passes / self._bytes_a_ms
        return halves * (fixed_us / 1000 + matrices) + moving + experts

    def _mixed(self, tokens: int) -> float:
        work, of = self._work, self._of
        fixed_us = work.blocks / 2 * of.chunk_layer_us + work.recurrent_layers * of.recurrent_chunk_us
        scanning = 2 * tokens * work.state_bytes / (self._flops_a_ms * of.recurrence)
        layers = self._layers(tokens) * (1 if tokens <= self._graph_tokens else self._unpruned)
        return layers + self._head(1) + fixed_us / 1000 + scanning

    def _launching(self) -> float:
        """The host's time for a step outside a CUDA graph."""
        work, of = self._work, self._of
        experts_us = of.launch_experts_us + of.launch_dispatch_us * work.parallel.dispatches
        packed = sum(count for kind, count in work.expert_layers.items() if kind.arithmetic != "16bit")
        microseconds = (
            work.blocks / 2 * of.launch_layer_us
            + work.expert_layers.total() * experts_us
            + packed * of.launch_packed_us
            + work.latent_layers * of.launch_latent_us
            + work.recurrent_layers * of.launch_recurrent_us
        )
        return microseconds / 1000 * self._halves(TYPICAL_CHUNK)

    def _layer_key_ms(self, work: AttentionWork, length: int, is_eager: bool, tile: int) -> float:
        """For one token of context, and a chunk of this length. A length of 1 is a decode."""
        of = self._of
        queries: float = max(length, tile) if length > 1 else 1
        is_long = is_eager and length >= LONG_CHUNK
        dims, share, expanding = work.dims, of.attention if is_long else of.paged_attention, 0.0
        read = of.read_fp8_kv if self._work.model.has_fp8_kv else of.read_kv
        if work.expanded_dims and is_long:
            dims = work.expanded_dims
            expanding = work.heads * dims * work.dims / (self._flops_a_ms * of.matmul)
        elif work.kind != "heads":  # all heads share the key, so even one token fills a tile
            queries, share, read = length, of.latent_attention, of.read_latents
        elif is_eager and length > 1:
            queries = max(queries, of.busy_queries / work.heads)
        arithmetic = 2 * queries * work.heads * (dims + 2 * of.softmax_dims) / (self._flops_a_ms * share)
        reading = work.key_bytes / (self._bytes_a_ms * read)
        return (self._together(reading, arithmetic) + expanding) / work.ratio

    def _key_ns(self, length: int, is_eager: bool = False, tile: int = TILE) -> float:
        layers = self._work.attention.items()
        return 1e6 * sum(count * self._layer_key_ms(each, length, is_eager, tile) for each, count in layers)

    def _share(self, bound: int, length: int) -> float:
        layers = [(each, count) for each, count in self._work.attention.items() if each.bound == bound]
        ms = sum(count * self._layer_key_ms(each, length, True, TILE) for each, count in layers)
        return 1e6 * ms / self._key_ns(length, is_eager=True)
