"""Linear layers and experts. Each shape keeps to tiles that agree, and never uses cuBLAS or a GEMV."""

import torch
from torch import Tensor

from pdserve.kernels.cuda.deterministic.agreement import RESULTS, agreeing_tiles, trial_inputs
from pdserve.kernels.cuda.deterministic.product import TILES, ProductTile, product
from pdserve.kernels.cuda.launch import Gpu, fitting_tile
from pdserve.kernels.cuda.linear import matmul, rowwise
from pdserve.kernels.cuda.linear.hopper import layers as hopper
from pdserve.kernels.cuda.linear.hopper.product import HopperTile
from pdserve.kernels.cuda.linear.matmul import MatmulTile
from pdserve.kernels.cuda.linear.packed import PackedProjections, PackedTile, packed_linear, packed_tiles
from pdserve.kernels.cuda.moe.experts import ExpertLayers, Tile, expert_tiles
from pdserve.kernels.cuda.moe.router import route_by_logits
from pdserve.kernels.interface import Experts, Linear, Norm
from pdserve.kernels.routing import Activation

LinearTile = ProductTile | MatmulTile | PackedTile | HopperTile

_HOPPER_TILES = (
    ProductTile(16, 16, 512, 2, 3),
    MatmulTile(64, 32, 256, 4, 4),
    MatmulTile(64, 128, 128, 4, 4),
    MatmulTile(128, 128, 64, 4, 5),
)
# By whether the layer is gated. That halves the outputs, which leaves shared memory for one more stage.
_WIDEST = {False: MatmulTile(128, 256, 64, 8, 3), True: MatmulTile(128, 256, 64, 8, 4)}
# Below 64 tokens Hopper has no fp8 instruction, and its 16-bit one rounds differently.
_FP8_TILES = (ProductTile(64, 32, 256, 4, 4), *TILES[1:])
_TRIAL_ROWS = 160  # for each expert, so that its largest tile is filled


def _form(linear: Linear) -> tuple[object, ...]:
    return linear.weight.shape, linear.precision, linear.block_rows, linear.bias is None


class DeterministicLinears:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._checked = gpu, PackedProjections(gpu)
        self._tiles: dict[tuple[object, ...], list[LinearTile]] = {}

    def project(
        self,
        x: Tensor,
        norm: Norm | None,
        linear: Linear,
        activation: Activation | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        height = len(linear.weight)
        out = x.new_empty((len(x), height // 2 if activation else height), dtype=dtype)
        return self.run(x, norm, linear, out, activation, add=False)

    def run(
        self,
        x: Tensor,
        norm: Norm | None,
        linear: Linear,
        out: Tensor,
        activation: Activation | None,
        add: bool,
    ) -> Tensor:
        gpu, height = self._gpu, len(linear.weight)

        def launch(tile: LinearTile, x: Tensor, out: Tensor) -> Tensor:
            if isinstance(tile, PackedTile | HopperTile):
                packed_linear(gpu, x, norm, linear, out, tile, activation, add)
                return out
            if isinstance(tile, MatmulTile):
                return matmul.matmul(
                    gpu, rowwise.normalize(gpu, x, norm), linear.weight, out, tile, activation, add
                )
            if linear.scale is None:
                return product(gpu, rowwise.normalize(gpu, x, norm), None, linear, out, tile, activation, add)
            return product(gpu, *rowwise.quantize(gpu, x, norm), linear, out, tile, activation, add)

        x, key = x.contiguous(), (*_form(linear), out.dtype, norm and norm.weight.dtype, activation, add)
        if key not in self._tiles:
            inputs, residual = trial_inputs(x, RESULTS // out.shape[1], x.shape[1], out.shape[1])
            if self._is_packed(linear):  # their first use compares the tiles with the reference
                self._checked.compile(inputs, norm, linear, activation, add)
            tiles = self._candidates(linear, x.dtype, out.dtype, activation is not None)
            layer = f"a projection from {x.shape[1]} to {height}"
            self._tiles[key] = agreeing_tiles(layer, tiles, launch, [inputs, residual.to(out.dtype)])
        return launch(fitting_tile(gpu, self._tiles[key], len(x), height), x, out)

    def _is_packed(self, linear: Linear) -> bool:
        return linear.packing is not None or (linear.scale is not None and not self._gpu.has_fp8)

    def _candidates(
        self, linear: Linear, dtype: torch.dtype, out_dtype: torch.dtype, is_gated: bool
    ) -> list[LinearTile]:
        if self._is_packed(linear):
            if hopper.serves(self._gpu, linear, dtype):
                return list(hopper.linear_tiles(linear))
            return [tile for _, tile in packed_tiles(dtype)]
        if matmul.serves(self._gpu, linear) and dtype == out_dtype:
            return [*_HOPPER_TILES, _WIDEST[is_gated]]
        return list(TILES if linear.scale is None else _FP8_TILES)


class DeterministicExperts:
    def __init__(self, gpu: Gpu, device: torch.device, linears: DeterministicLinears) -> None:
        self._gpu, self._linears, self._layers = gpu, linears, ExpertLayers(gpu, device)
        self.tally = self._layers.tally
        self._tiles: dict[tuple[object, ...], list[tuple[float, Tile]]] = {}

    def add(self, x: Tensor, experts: Experts, residual: Tensor, router_input: Tensor | None = None) -> None:
        routing, routed = experts.routing, x if router_input is None else router_input

        def launch(tile: Tile, x: Tensor, routed: Tensor, residual: Tensor) -> Tensor:
            logits = self._linears.project(routed, None, Linear(experts.router), dtype=torch.float32)
            self._layers.add_assigned(tile, x, experts, residual, route_by_logits(self._gpu, logits, experts))
            return residual

        if (key := (routing, *_form(experts.gate_up), *_form(experts.down))) not in self._tiles:
            tally, ranges = self.tally.clone(), expert_tiles(self._gpu, experts, x.dtype)
            widths = x.shape[1], routed.shape[1], residual.shape[1]
            inputs = trial_inputs(x, _TRIAL_ROWS * routing.experts // routing.top_k, *widths)
            for _, tile in ranges:
                self._layers.check(x, experts, tile)
            kept = agreeing_tiles("a layer of experts", [tile for _, tile in ranges], launch, inputs)
            self._tiles[key] = [(most, tile) for most, tile in ranges if any(tile is each for each in kept)]
            self.tally.copy_(tally)
        ranges, mean_rows = self._tiles[key], len(x) * routing.top_k / routing.experts
        launch(next((tile for most, tile in ranges if mean_rows <= most), ranges[-1][1]), x, routed, residual)
