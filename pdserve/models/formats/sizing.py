"""From the settings alone: how large a model's weights are in memory, and how they can be sharded."""

from collections.abc import Iterator
from typing import NamedTuple

from pdserve.common.errors import UsageError
from pdserve.models.formats.settings import Scheme
from pdserve.models.spec import GroupedQuerySpec, LatentSpec, ModelSpec, RecurrentSpec


class Part(NamedTuple):
    """A layer's matrices that are quantised alike, such as its attention or its routed experts."""

    name: str  # of the last of them, whose inputs are divided among the ranks
    inputs: int
    parameters: int
    is_routed: bool = False


def in_memory(stored: Scheme | None, flag: str | None) -> Scheme | None:
    """How a matrix is served under this value of `--quantization`. None is in `--dtype`."""
    if flag == "fp8" and (stored is None or stored.format == "block fp8"):
        return Scheme("fp8")
    return None if flag == "none" else stored


def served_name(spec: ModelSpec, flag: str | None) -> str:
    """For the fingerprint and for reports."""
    stored = [scheme for _, scheme in spec.quantization.rules] if spec.quantization else []
    served = {each.format for scheme in (*stored, None) if (each := in_memory(scheme, flag))}
    return " and ".join(sorted(served)) or "none"


def _mlp_parts(spec: ModelSpec, layer: str, index: int) -> Iterator[Part]:
    each = spec.mlp_matrices * spec.hidden  # parameters for each unit of an MLP's width
    if width := spec.mlp_width(index):
        yield Part(f"{layer}.{spec.names.mlp}.down_proj", width, each * width)
    if not (experts := spec.layer(index).experts):
        return
    block = layer if experts.beside_mlp else f"{layer}.{experts.block}"
    down, width = experts.projections[-1], experts.intermediate
    routed = spec.mlp_matrices * (experts.latent or spec.hidden) * width * experts.routing.experts
    yield Part(f"{block}.experts.0.{down}", width, routed, is_routed=True)
    if experts.latent:  # each rank has all of both projections, so no size divides their inputs
        yield Part(f"{block}.fc2_latent_proj", 0, 2 * spec.hidden * experts.latent)
    if width := experts.shared_intermediate:
        yield Part(f"{block}.{experts.shared}.{down}", width, each * width)


def _parts(spec: ModelSpec) -> Iterator[Part]:
    for index in range(spec.layers):
        name, mixer = f"model.layers.{index}", spec.layer(index).mixer
        yield from _mlp_parts(spec, name, index)
        if mixer is None:
            continue
        is_recurrent = isinstance(mixer, RecurrentSpec)
        output = f"{spec.names.recurrent}.out_proj" if is_recurrent else f"{spec.names.attention}.o_proj"
        heads = spec.heads if isinstance(mixer, LatentSpec) else mixer.heads
        size = mixer.head_dim if isinstance(mixer, GroupedQuerySpec) else mixer.value_dim
        yield Part(f"{name}.{output}", heads * size, spec.mixer_parameters(index))


def _served(spec: ModelSpec, flag: str | None) -> list[tuple[Part, Scheme | None]]:
    assert spec.quantization
    return [(part, in_memory(spec.quantization.scheme(part.name), flag)) for part in _parts(spec)]


def layer_bytes(spec: ModelSpec, flag: str | None, value_bytes: int) -> int:
    """Of all layers' matrices, where one that is not quantised takes `value_bytes` a weight."""
    if not spec.quantization:
        return spec.layer_parameters * (1 if flag == "fp8" else value_bytes)
    served = _served(spec, flag)
    return int(
        sum(part.parameters * (each.bytes_per_weight if each else value_bytes) for part, each in served)
    )


def _split_group(served: list[tuple[Part, Scheme | None]], tp_size: int, ep_size: int) -> str | None:
    for part, scheme in served:
        ranks = tp_size // ep_size if part.is_routed else tp_size
        if scheme and scheme.group and ranks > 1 and part.inputs // ranks % scheme.group:
            return (
                f"gives a rank {part.inputs // ranks} inputs of {part.name}, which splits its "
                f"{scheme.format} groups of {scheme.group}"
            )
    return None


def layouts(spec: ModelSpec, flag: str | None) -> dict[int, str]:
    """Each tensor-parallel size that can shard the model, and its flags, with the least `--ep-size`."""
    served, found = _served(spec, flag) if spec.quantization else [], {}
    for tp_size in (size for size in range(1, spec.heads + 1) if spec.heads % size == 0):
        for ep_size in (size for size in range(1, tp_size + 1) if tp_size % size == 0):
            try:
                spec.check_sizes(tp_size, ep_size)
            except UsageError:
                continue
            if not _split_group(served, tp_size, ep_size):
                found[tp_size] = f"--tp-size {tp_size}" + (f" --ep-size {ep_size}" if ep_size > 1 else "")
                break
    return found


def check_groups(spec: ModelSpec, flag: str | None, tp_size: int, ep_size: int) -> None:
    """Raise if these sizes would divide weights that share a scale between two ranks."""
    if spec.quantization and (problem := _split_group(_served(spec, flag), tp_size, ep_size)):
        working = layouts(spec, flag)
        nearest = working[min(working, key=lambda size: abs(size - tp_size))]
        raise UsageError(
            f"a tensor-parallel size of {tp_size} {problem}: use {nearest}, or dequantise the weights with "
            "--quantization none"
        )
