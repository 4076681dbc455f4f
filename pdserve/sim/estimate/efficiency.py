"""What our kernels get out of a card. `scripts/calibrate-planner.py` measures it, and writes h100.json."""

from pathlib import Path

import msgspec
from msgspec import Struct

from pdserve.sim.config import Parallel
from pdserve.sim.profile import TimedStep

DATA = Path(__file__).with_name("h100.json")


class Efficiency(Struct, frozen=True):
    """The defaults are rough figures from kernel benchmarks, from which the fit starts."""

    # Shares of the data sheet's memory bandwidth
    read_weights: float = 0.88
    read_fp8: float = 0.85
    read_block_fp8: float = 0.87
    read_4bit: float = 0.76
    read_kv: float = 0.9
    read_fp8_kv: float = 0.8
    read_latents: float = 0.78
    update_state: float = 0.85
    # Shares of its arithmetic. Four-bit weights are multiplied in 16 bits.
    matmul: float = 0.72
    matmul_fp8: float = 0.62
    matmul_block_fp8: float = 0.6
    matmul_4bit: float = 0.64
    experts: float = 0.8  # of what a plain matrix in the same format gets, except in 4 bits
    attention: float = 0.7  # cuDNN's, for long chunks
    paged_attention: float = 0.5  # our own, for short chunks and in CUDA graphs
    busy_queries: float = 12000.0  # tokens times heads; outside a graph, fewer leave part of the card idle
    latent_attention: float = 0.4
    recurrence: float = 0.05
    softmax_dims: float = 20.0  # a score's softmax costs as much as this many more dimensions of a head
    overlap: float = 3.0  # reading and arithmetic add up as a norm of this order
    # Microseconds for each layer, whatever its size
    layer_us: float = 8.0
    batch_layer_us: float = 10.0  # more with several tokens, which need more kernels
    chunk_layer_us: float = 10.0  # and more again with prompt chunks
    experts_layer_us: float = 15.0
    dispatch_layer_us: float = 25.0  # more, if tokens travel to them by all-to-all
    latent_layer_us: float = 15.0
    recurrent_layer_us: float = 8.0
    recurrent_chunk_us: float = 30.0
    # Microseconds of the host's time to launch a layer outside a CUDA graph, and what each kind adds
    launch_layer_us: float = 450.0
    launch_experts_us: float = 400.0
    launch_packed_us: float = 200.0  # more for experts with packed weights
    launch_dispatch_us: float = 1500.0
    launch_latent_us: float = 500.0
    launch_recurrent_us: float = 400.0
    # How often a token's values pass through memory
    hidden_passes: float = 12.0
    head_passes: float = 6.0
    expert_passes: float = 3.0
    dispatch_passes: float = 3.0
    routing_spread: float = 0.8  # tokens favour the same experts, so they touch as many as this share would


class MeasuredShape(Struct, frozen=True):
    case: str
    shape: str
    fp8: bool  # weights and KV
    parallel: Parallel
    device: str
    date: str
    steps: list[TimedStep]


class Calibration(Struct, frozen=True):
    efficiency: Efficiency
    held_out: list[str]  # the cases that the fit did not see
    measurements: list[MeasuredShape]


def load_calibration() -> Calibration:
    return msgspec.json.decode(DATA.read_bytes(), type=Calibration)
