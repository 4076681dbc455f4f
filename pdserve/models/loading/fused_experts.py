"""Checkpoints that store all of a layer's experts in two tensors, read as if each had its own."""

from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.models.formats.stored import UNSCALED
from pdserve.models.loading.sources import Source, TensorSlice
from pdserve.models.spec import ExpertSpec

# What follows a fused tensor's name, for each tensor of an expert.
SUFFIXES = {
    "weight": "",
    "bias": "_bias",
    "weight_scale_inv": "_scale_inv",  # block fp8
    "weight_packed": "_blocks",  # MXFP4, in which gpt-oss has an axis for the bytes of each group
    "weight_scale": "_scales",
}
GROUP_BYTES = 16


class FusedExperts:
    """Serves `PREFIX.7.up_proj.weight` and the like as views of `PREFIX.gate_up_proj` and `down_proj`."""

    def __init__(self, source: Source, prefix: str, spec: ExpertSpec, hidden: int) -> None:
        self._source, self._prefix, self._spec = source, prefix, spec
        self._transposed = False
        if source.has(f"{prefix}.gate_up_proj"):
            stored = source.read(f"{prefix}.gate_up_proj", None)
            has_blocks = source.has(f"{prefix}.gate_up_proj_scale_inv") and not spec.interleaved
            if stored.dtype not in UNSCALED and not has_blocks:
                raise UsageError(
                    f"{prefix}.gate_up_proj has quantised experts in one fused tensor, which is supported "
                    "only in MXFP4 and block fp8: use the 16-bit checkpoint, with --quantization fp8"
                )
            # Checkpoints are [expert, in, out] or [expert, out, in]. At most one tensor is square.
            shapes = stored.shape[1:], source.read(f"{prefix}.down_proj", None).shape[1:]
            self._transposed = shapes != ((2 * spec.intermediate, hidden), (hidden, spec.intermediate))

    @staticmethod
    def is_stored(source: Source, prefix: str) -> bool:
        return source.has(f"{prefix}.gate_up_proj") or source.has(f"{prefix}.gate_up_proj_blocks")

    def has(self, name: str) -> bool:
        _, projection, kind = name.removeprefix(f"{self._prefix}.").split(".")
        return kind in SUFFIXES and self._source.has(self._fused_name(projection, kind))

    def read(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice | None = None) -> Tensor:
        expert, projection, kind = name.removeprefix(f"{self._prefix}.").split(".")
        gate, _, down = self._spec.projections
        fused, one = self._fused_name(projection, kind), TensorSlice(range(int(expert), int(expert) + 1))
        if not shape or not part:  # only its dtype is wanted
            return self._source.read(fused, None)
        shape = shape if projection == down else (2 * shape[0], *shape[1:])
        if kind == "weight_packed":
            shape = shape[0], shape[1] // GROUP_BYTES, GROUP_BYTES
        stored = self._spec.routing.experts, *(shape[::-1] if self._transposed else shape)
        tensor = self._source.read(fused, stored, one)[0]
        if tensor.ndim > 1:
            tensor = tensor.mT if self._transposed else tensor.flatten(1)
        if projection != down:
            gates, ups = (tensor[::2], tensor[1::2]) if self._spec.interleaved else tensor.chunk(2)
            tensor = gates if projection == gate else ups
        return tensor[part.slices(tensor.ndim)]

    def _fused_name(self, projection: str, kind: str) -> str:
        fused = "down_proj" if projection == self._spec.projections[-1] else "gate_up_proj"
        return f"{self._prefix}.{fused}{SUFFIXES[kind]}"
