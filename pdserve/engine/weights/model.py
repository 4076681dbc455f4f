"""One loaded model on one rank, and where each of its tensors last came from.

A trainer sends tensors in any order, over many calls, but a unit can be built only from all of its tensors.
So they are kept until the unit's last one has come. One that the trainer never sends, because it is frozen,
is read from the checkpoint again.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pdserve.common.errors import UsageError
from pdserve.common.updates import TensorInfo
from pdserve.engine.weights.trainer import dtype_of
from pdserve.models.formats.stored import UNSCALED
from pdserve.models.loading.sources import Checkpoint, Source, TensorSlice, text_model_name
from pdserve.models.loading.staging import StagedCheckpoint, Uploader
from pdserve.models.loading.units import Inputs, Unit, Units
from pdserve.models.loading.weights import open_weights

KEPT_ON_GPU_BYTES = 2 << 30  # of received tensors that wait for the rest of their unit; more go to the host
# Transformers 5 trains a layer's experts as two tensors, even where checkpoints have three for each expert.
ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(?:(?:gate|up)_proj|(down_proj))\.weight")
EXPERT_NUMBER = re.compile(r"\.experts\.\d+\.")

Reader = Callable[[Path | None], Source]  # for a model whose tensors are not named as the checkpoint's


def fused_name(name: str) -> str:
    """The tensor of all experts that includes this one, or else the name itself."""
    found = ONE_EXPERT.fullmatch(name)
    return f"{found[1]}.{found[2] or 'gate_up_proj'}" if found else name


def _stamp(path: Path | None) -> object:
    """It changes when a checkpoint's files do."""
    files = sorted(path.glob("*.safetensors")) if path and path.is_dir() else [path] if path else []
    return [(each, each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.exists()]


class _Received:
    """A unit's source: the trainer's tensors, and the checkpoint's for the rest."""

    def __init__(self, tensors: dict[str, Tensor], unit: Unit, checkpoint: Source | None) -> None:
        self._tensors, self._found, self._checkpoint = tensors, unit.inputs.found, checkpoint

    def has(self, name: str) -> bool:
        return name in self._tensors or name in self._found

    def read(self, name: str, shape: tuple[int, ...] | None, part: TensorSlice | None = None) -> Tensor:
        if (tensor := self._tensors.get(name)) is None:
            if self._checkpoint is None:
                raise UsageError(f"{name} is needed too, and was not sent")
            return self._checkpoint.read(name, shape, part)
        if shape and tensor.shape != shape:
            raise UsageError(f"{name} was sent as {list(tensor.shape)}, but the model has {list(shape)}")
        return tensor[part.slices(tensor.ndim)] if part else tensor


class LiveModel:
    def __init__(
        self,
        units: Units,
        path: Path | None,
        device: torch.device,
        uploader: Callable[[], Uploader],
        moving_experts: int,
        reader: Reader | None,
    ) -> None:
        """`path` is None for dummy weights. Load balancing may bring any of `moving_experts` to this rank."""
        self._moving_experts, self._reader = moving_experts, reader
        self._units, self._device, self._uploader = units, device, uploader
        self._path, self._stamp = path, _stamp(path)
        self._received: dict[str, Tensor] = {}
        self._on_gpu: dict[str, int] = {}  # the sizes of those that are there
        self._sent: set[str] = set()  # these differ from the checkpoint's, and so do their fused forms
        self._lacking: dict[Unit, set[str]] = {}  # the units that were sent a part, and what each still lacks
        self.replaced = 0  # a count of units
        for unit in units.all:
            self._set_inputs(unit, unit.inputs)

    @property
    def problem(self) -> str | None:
        unit = next((unit for unit in self._units.all if not unit.is_loaded), None)
        if unit is None:
            return None
        lacking = self._lacking.get(unit)
        name = min(lacking, key=lambda name: not self._was_sent(name)) if lacking else None
        what = f"without {name}" if name else f"in the layer of {unit.name}"
        return f"its weights are incomplete, {what}: update them in one pause, sending every tensor"

    # Checkpoints

    def check_checkpoint(self, path: Path | None) -> None:
        """Dummy weights do not say which tensors their format has, so only a load shows what is lacking."""
        source = open_weights(path, self._device)
        if not (path and self._path) or self._reader:
            return
        for name in (name for unit in self._units.all for name in unit.inputs.tensors):
            if source.has(name) or not source.has(fused_name(name)):
                stored = source.read(name, None)
                self._check_tensor(name, tuple(stored.shape), stored.dtype)

    def load_checkpoint(self, path: Path | None) -> None:
        """If it fails, the units that it has replaced are no longer `is_loaded`."""
        stamp, source, inputs = _stamp(path), self._open(path, self._units.all), {}
        try:
            for unit in self._units.all:
                inputs[unit] = self._replace(unit, source)
            if stamp != _stamp(path):
                raise UsageError(f"the files in {path} changed while they were read: update again")
        except BaseException:
            self.invalidate(inputs)
            raise
        for unit in self._units.all:
            self._set_inputs(unit, inputs[unit])
        self._path, self._stamp = path, stamp
        self._sent.clear()
        self.settle()
        vars(self).pop("_users", None)

    def invalidate(self, units: Iterable[Unit] | None = None) -> None:
        for unit in self._units.all if units is None else units:
            unit.is_loaded = False

    def restore(self) -> None:
        """Load again what has been lost, as far as the checkpoint still has it."""
        lost = [unit for unit in self._units.all if not unit.is_loaded]
        units = [unit for unit in lost if not any(map(self._was_sent, unit.inputs.tensors))]
        if units and self._is_intact:
            source = self._open(self._path, units)
            for unit in units:
                self._replace(unit, source)

    # A trainer's tensors

    def check_tensors(self, tensors: list[TensorInfo]) -> set[str]:
        """Returns the names that it has a use for, or may ignore because the checkpoint has them too."""
        known = set()
        for each in tensors:
            if (name := text_model_name(each.name)) in self._users:
                self._check_tensor(name, each.shape, dtype_of(each))
                known.add(each.name)
        if len(known) < len(tensors) and self._path and self._is_intact:
            checkpoint = open_weights(self._path, self._device)
            known |= {each.name for each in tensors if checkpoint.has(text_model_name(each.name))}
        return known

    def receive(self, name: str, tensor: Tensor) -> None:
        """Replace each unit that the tensor completes."""
        if not (units := self._users.get(name := text_model_name(name))):
            return
        self._received[name] = tensor
        for unit in units:
            lacking = self._lacking.setdefault(unit, set(unit.inputs.tensors))
            lacking -= (
                {name} if name in unit.inputs.tensors else {n for n in lacking if fused_name(n) == name}
            )
            if not lacking:
                self._replace_from_trainer(unit, None)
                del self._lacking[unit]
        for unit in units:
            self._drop_unless_needed(unit)
        if tensor.is_cuda and name in self._received:
            self._on_gpu[name] = tensor.nbytes
            if sum(self._on_gpu.values()) > KEPT_ON_GPU_BYTES:
                self.move_to_host()

    def complete(self, names: list[str]) -> None:
        """The call that brought these tensors is over, so their units take the rest from the checkpoint."""
        units = [unit for unit in self._units_of(names) if unit in self._lacking]
        checkpoint = open_weights(self._path, self._device) if units and self._is_intact else None
        for unit in units:
            lacking, fused = self._lacking[unit], self._names(unit) - unit.inputs.tensors.keys()
            has_half_fused = 0 < len(fused & self._received.keys()) < len(fused)
            if checkpoint and not has_half_fused and not any(map(self._was_sent, lacking)):
                self._replace_from_trainer(unit, checkpoint)
            else:
                unit.is_loaded = False

    def abandon(self, names: list[str], is_half_way: bool) -> None:
        """A call has failed. If that leaves the model half way, its tensors have to be sent again."""
        for unit in self._units_of(names):
            self._lacking.pop(unit, None)
            self._drop_unless_needed(unit)
            unit.is_loaded &= not is_half_way
        if is_half_way:
            self._sent.update(map(text_model_name, names))

    def settle(self) -> None:
        """The update is over. A tensor kept from it would complete its unit too early in the next one."""
        self._lacking.clear()
        self._received.clear()
        self._on_gpu.clear()

    def move_to_host(self) -> None:
        self._received.update(
            (name, self._received[name].cpu()) for name in self._on_gpu.keys() & self._received
        )
        self._on_gpu.clear()

    @cached_property
    def _users(self) -> dict[str, list[Unit]]:
        """By the name of a tensor."""
        users = defaultdict(list)
        for unit in self._units.all:
            for name in self._names(unit):
                users[name].append(unit)
        return dict(users)

    @property
    def _is_intact(self) -> bool:
        return self._stamp == _stamp(self._path)

    def _set_inputs(self, unit: Unit, inputs: Inputs) -> None:
        unit.inputs = inputs
        if not self._moving_experts:
            return
        inputs.parts = [part for part in inputs.parts if not EXPERT_NUMBER.search(part[0])]
        kinds = {EXPERT_NUMBER.sub(".experts.0.", name): name for name in inputs.tensors}
        for kind, name in kinds.items():
            every = {EXPERT_NUMBER.sub(f".experts.{number}.", kind) for number in range(self._moving_experts)}
            inputs.tensors |= dict.fromkeys(every, inputs.tensors[name])
            inputs.found |= every if name in inputs.found else set()

    def _names(self, unit: Unit) -> set[str]:
        return {*unit.inputs.tensors, *map(fused_name, unit.inputs.tensors)}

    def _units_of(self, names: list[str]) -> list[Unit]:
        return list(dict.fromkeys(u for name in names for u in self._users.get(text_model_name(name), ())))

    def _was_sent(self, name: str) -> bool:
        return name in self._sent or fused_name(name) in self._sent

    def _check_tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        served = self._users[name][0].inputs.tensors.get(name)
        if served and shape != served.shape:
            raise UsageError(f"the new {name} is {list(shape)}, but the model has {list(served.shape)}")
        wanted = served.dtype if served else dtype
        if self._path and dtype != wanted and not (dtype in UNSCALED and wanted in UNSCALED):
            raise UsageError(
                f"the new {name} is {dtype}, but the served checkpoint has {wanted}: use the same format"
            )

    def _replace_from_trainer(self, unit: Unit, checkpoint: Source | None) -> None:
        self._replace(unit, _Received(self._received, unit, checkpoint))
        self._sent.update(self._names(unit) & self._received.keys())

    def _drop_unless_needed(self, unit: Unit) -> None:
        for name in () if unit in self._lacking else self._names(unit):
            if not any(user in self._lacking for user in self._users[name]):
                self._received.pop(name, None)
                self._on_gpu.pop(name, None)

    def _replace(self, unit: Unit, source: Source) -> Inputs:
        inputs = self._units.replace(unit, source)
        self.replaced += 1
        return inputs

    def _open(self, path: Path | None, units: list[Unit]) -> Source:
        source = self._reader(path) if self._reader else open_weights(path, self._device)
        if self._device.type == "cuda" and isinstance(source, Checkpoint):
            parts = (part for unit in units for part in unit.inputs.parts)
            return StagedCheckpoint(source, self._uploader(), parts)
        return source
