"""Checkpoints that store all of a layer's experts in two tensors, read as if each had its own."""

from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.models.loading.weights import UNSCALED, Source, TensorSlice
from pdserve.models.spec import ExpertSpec


class FusedExperts:
    """Serves `PREFIX.7.up_proj.weight` and the like as views of `PREFIX.gate_up_proj` and `down_proj`."""

    def __init__(self, source: Source, prefix: str, spec: ExpertSpec, hidden: int) -> None:
        self._source, self._prefix, self._spec = source, prefix, spec
        count, width = spec.routing.experts, spec.intermediate
        # Some checkpoints are [expert, in, out] and others [expert, out, in]. At most one tensor is square.
        stored = [source.read(f"{prefix}.{name}", None).shape for name in ("gate_up_proj", "down_proj")]
        transposed = stored != [(count, 2 * width, hidden), (count, hidden, width)]
        self._weights = {}
        for name, outputs, inputs in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
            shape = (count, inputs, outputs) if transposed else (count, outputs, inputs)
            tensor = source.read(f"{prefix}.{name}", shape)
            if tensor.dtype not in UNSCALED:
                raise UsageError(
                    f"{prefix}.{name} has quantised experts in one fused tensor, which is not supported: "
                    "use the 16-bit checkpoint, with --quantization fp8 if it is too large"
                )
            self._weights[name] = tensor.mT if transposed else tensor

    def has(self, name: str) -> bool:
        return False  # the loader asks only about fp8 scales

    def read(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice | None = None) -> Tensor:
        expert, projection, kind = name.removeprefix(f"{self._prefix}.").split(".")
        gate, _, down = self._spec.projections
        fused = "down_proj" if projection == down else "gate_up_proj"
        tensor = self._weights[fused]
        if kind == "bias":
            tensor = self._source.read(f"{self._prefix}.{fused}_bias", tuple(tensor.shape[:2]))
        tensor = tensor[int(expert)]
        if projection != down:
            gates, ups = (tensor[::2], tensor[1::2]) if self._spec.interleaved else tensor.chunk(2)
            tensor = gates if projection == gate else ups
        return tensor[part.slices(tensor.ndim)] if part else tensor
