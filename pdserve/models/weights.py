"""Named tensors from safetensors files or from a seed, converted for serving."""

import hashlib
import zlib
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.kernels.interface import Linear
from pdserve.kernels.reference.linear import FP8, quantize_rows
from pdserve.models.files import read_json


class Source(Protocol):
    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor: ...


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = read_json(folder / "model.safetensors.index.json").get("weight_map")
        paths = (
            [folder / name for name in set(index.values())] if index else list(folder.glob("*.safetensors"))
        )
        if not paths:
            raise UsageError(
                f"{folder} has no safetensors weights: convert the checkpoint, or use --load-format dummy"
            )
        self._files: dict[str, Any] = {}
        for path in sorted(paths):
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise UsageError(f"cannot read the weights in {path} ({error}): fetch them again") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        if name not in self._files:
            raise UsageError(f"the checkpoint in {self._folder} lacks {name}: fetch all of its files again")
        tensor: Tensor = self._files[name].get_tensor(name)
        if shape and tensor.shape != shape:
            raise UsageError(
                f"{name} is {list(tensor.shape)} in {self._folder}, but config.json implies {list(shape)}: "
                "use the config that belongs to these weights"
            )
        return tensor


class DummyWeights:
    """Normal(0, 0.02) weights that are equal on every machine and device.

    A GPU's own generator depends on the card, so rows are cut from one host-made sequence instead.
    """

    STARTS = 4_194_301  # a prime, so that the rows of a tensor all start at different places
    WIDEST = 1 << 17

    def __init__(self, device: torch.device) -> None:
        values = np.random.RandomState(0).standard_normal(self.STARTS + self.WIDEST) * 0.02
        self._values = torch.from_numpy(values).to(torch.bfloat16).to(device)

    def read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        assert shape, "dummy weights have no scales"
        if name.endswith("norm.weight"):
            return self._values.new_ones(shape)
        first, stride = zlib.crc32(name.encode()), zlib.crc32(name[::-1].encode()) % (self.STARTS - 1) + 1
        rows = torch.arange(shape[0] if len(shape) == 2 else 1, device=self._values.device)
        return self._values.unfold(0, shape[-1], 1)[(first + stride * rows) % self.STARTS].view(shape)


class Loader:
    """Reads tensors onto the device in the serving dtype, and digests them for the fingerprint."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype, quantize: bool) -> None:
        self.device = device
        self._source = source
        self._dtype = dtype
        self._quantize = quantize
        self._digest = hashlib.sha256()

    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape).to(self._dtype)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        weight = self._read(f"{name}.weight", (outputs, inputs))
        offset = self.tensor(f"{name}.bias", outputs) if bias else None
        if weight.dtype == FP8:
            scale = self._read(f"{name}.weight_scale", None).float().flatten()
            if len(scale) not in (1, outputs):
                raise UsageError(f"{name} has fp8 scales by block: use per-tensor or per-channel scales")
            return Linear(weight, offset, scale.expand(outputs).contiguous())
        if self._quantize:
            weight, scale = quantize_rows(weight)
            return Linear(weight, offset, scale)
        return Linear(weight.to(self._dtype), offset)

    def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        tensor = self._source.read(name, shape).to(self.device, copy=True)
        raw = tensor.reshape(-1).view(torch.uint8)
        # A wrapping sum sees every byte, gives the same on any device, and runs at memory speed.
        checksum = int((raw.view(torch.int64) if len(raw) % 8 == 0 else raw).sum())
        self._digest.update(f"{name} {checksum}\n".encode())
        return tensor
