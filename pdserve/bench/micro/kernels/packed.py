"""Packed weights at DeepSeek-V3's sizes, with the tile that is served and with its neighbours."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from pdserve.bench.micro.kernels.attention import StepSize, new_report, relative_error, seconds_of
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.linear.packed import PACKED_TILES, PackedTile, packed_linear
from pdserve.kernels.cuda.moe.experts import add_experts
from pdserve.kernels.interface import Experts, Linear
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.kernels.reference.experts import route
from pdserve.kernels.reference.packed import project_packed
from pdserve.kernels.routing import Routing
from pdserve.models.formats.settings import Scheme
from pdserve.models.loading.weights import FORMATS

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
HIDDEN, DENSE_INPUTS, EXPERT_WIDTH = 7168, 16384, 2048
ROUTING = Routing(64, 8, True)  # a quarter of the model's experts, so 4,096 tokens give each 512
CHECKED_TOKENS = 4  # the last ones
BLOCK_FP8 = Scheme("block fp8", 128, 128)
DECODE_FORMATS = (BLOCK_FP8, Scheme("mxfp4", 32), Scheme("nvfp4", 16), Scheme("int4", 32))


def _random(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=DEVICE).mul_(deviation)


def _matrix(scheme: Scheme, outputs: int, inputs: int) -> Linear:
    return FORMATS[scheme.format].dummy(_random(outputs, inputs, deviation=0.02), scheme)


def _experts(scheme: Scheme) -> Experts:
    gate_up, down = (
        Linear.join([_matrix(scheme, *size) for _ in range(ROUTING.experts)], torch.stack)
        for size in ((2 * EXPERT_WIDTH, HIDDEN), (HIDDEN, EXPERT_WIDTH))
    )
    router = _random(ROUTING.experts, HIDDEN, deviation=0.02)
    return Experts(ROUTING, router, None, range(ROUTING.experts), gate_up, down)


def _tiles(rows: float) -> list[PackedTile]:
    """The tile that serves so many rows, and then those that differ from it in one way."""
    tile = next(tile for most, tile in PACKED_TILES if rows <= most)
    return [
        tile,
        tile._replace(columns=2 * tile.columns),
        tile._replace(columns=tile.columns // 2),
        tile._replace(depth=tile.depth // 2),
        tile._replace(warps=4 if tile.warps == 8 else 8),
        tile._replace(stages=tile.stages + 1),
    ]


def _fp8_tflop_s() -> float:
    square, ones = _random(8192, 8192).to(torch.float8_e4m3fn), torch.ones((8192, 1), device=DEVICE)
    product = partial(torch._scaled_mm, square, square.T, ones, ones.T, out_dtype=DTYPE, use_fast_accum=True)
    return 2 * 8192**3 / seconds_of(product) / 1e12


class PackedBench:
    note = (
        "Times include quantising the input, and for experts routing. Decode counts the packed bytes of the "
        "experts touched.\nA tile is tokens x outputs x depth, warps, stages. The served ones are "
        "PACKED_TILES in pdserve/kernels/cuda/linear/packed.py."
    )
    steps = (StepSize(1, 4096, 0), *(StepSize(batch, 1, 0) for batch in (16, 64, 256)))

    def __init__(self, shape: str) -> None:
        self._gpu, self.report = Gpu.of(DEVICE), new_report(shape, "bfloat16")
        if self._gpu.has_fp8:
            self.report.matmul_tflop_s = _fp8_tflop_s()

    def run(self, step: StepSize) -> None:
        if not step.is_decode:
            self._dense(step, BLOCK_FP8)
        for scheme in DECODE_FORMATS if step.is_decode else (BLOCK_FP8,):
            self._routed(step, scheme)

    def _dense(self, step: StepSize, scheme: Scheme) -> None:
        x, linear = _random(step.tokens, DENSE_INPUTS), _matrix(scheme, HIDDEN, DENSE_INPUTS)

        def launch(out: Tensor, tile: PackedTile) -> None:
            packed_linear(self._gpu, x, linear, out, tile, None, add=False)

        name, work = f"dense {scheme.format}, {HIDDEN} x {DENSE_INPUTS}", 2 * x.numel() * HIDDEN
        self._time(step, name, launch, len(x), work, project_packed(x[-CHECKED_TOKENS:].float(), linear))

    def _routed(self, step: StepSize, scheme: Scheme) -> None:
        experts, x = _experts(scheme), _random(step.sequences * step.tokens, HIDDEN)
        touched, pairs = len(route(x, experts)[1].unique()), len(x) * ROUTING.top_k
        work: float = 2 * pairs * 3 * EXPERT_WIDTH * HIDDEN
        if step.is_decode:
            tensors = (*experts.gate_up.tensors.values(), *experts.down.tensors.values())
            work = touched * sum(each[0].nbytes for each in tensors)
        # The reference has all gates first, where the kernels have a gate and its up side by side.
        halves = experts.gate_up.map(lambda rows: torch.cat([rows[:, ::2], rows[:, 1::2]], 1))
        checked = x[-CHECKED_TOKENS:].float()
        expected = torch.zeros_like(checked)
        ReferenceKernels().experts_add(checked, replace(experts, gate_up=halves), expected)
        name, launch = f"{touched} experts in {scheme.format}", partial(add_experts, self._gpu, x, experts)
        self._time(step, name, launch, pairs / ROUTING.experts, work, expected)

    def _time(
        self,
        size: StepSize,
        name: str,
        launch: Callable[[Tensor, PackedTile], None],
        rows: float,
        work: float,
        expected: Tensor,
    ) -> None:
        for index, tile in enumerate(_tiles(rows)):
            label = f"{name}: {tile.rows} x {tile.columns} x {tile.depth}, {tile.warps}, {tile.stages}"
            out = expected.new_zeros((size.sequences * size.tokens, HIDDEN), dtype=DTYPE)
            try:
                launch(out, tile)
            except OutOfResources:
                self.report.skipped[label] = "the tile does not fit this GPU's shared memory"
                continue
            error, seconds = (
                relative_error(out[-CHECKED_TOKENS:], expected),
                seconds_of(partial(launch, out, tile)),
            )
            self.report.add(size, label if index else f"{label} (served)", seconds, work, error)
