"""Checks that a profile was measured on the model that is being planned for."""

import math
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import locate
from pdserve.models.architectures import parse_spec
from pdserve.models.formats.sizing import layer_bytes
from pdserve.models.loading.files import read_json
from pdserve.models.shapes import SHAPES
from pdserve.models.spec import ModelSpec
from pdserve.sim.profile import ModelShape, Profile

WEIGHT_TOLERANCE = 0.02  # a fine-tuned model may have a few more tokens in its vocabulary
# The models that a built-in shape stands for. They are gated, so their config.json may be out of reach.
HUB_NAMES = {"8b": ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct")}


def profile_for(model: str | None, profile: Profile, profile_name: str) -> Profile:
    """The profile, if its step times are valid for `model`. Only the model's config.json is read."""
    if model is None or model == profile.model or model in HUB_NAMES.get(profile.model, ()):
        return profile
    measured = f"the profile {profile_name} was measured on {profile.model}"
    remedy = f"make one with `pdserve bench profile --model-path {model}`, and give it as --profile"
    if profile.shape is None:
        raise UsageError(f"{measured}, and has no sizes to compare with {model}: {remedy}")
    try:
        spec = _read_spec(model)
    except UsageError as error:
        raise UsageError(
            f"{measured}, and {model} cannot be compared with it, because {error}. Without --model-path, "
            f"the figures are those of {profile.model}"
        ) from None
    if differences := _differences(spec, profile, profile.shape):
        raise UsageError(f"{measured}, and {model} differs ({'; '.join(differences)}): {remedy}")
    return replace(profile, context_length=min(profile.context_length, spec.max_positions))


def _read_spec(model: str) -> ModelSpec:
    if model.lower() in SHAPES and not Path(model).is_dir():
        return parse_spec(SHAPES[model.lower()])
    settings = read_json(locate(model, None, "model").path / "config.json")
    if not settings:
        raise UsageError(f"{model} has no config.json: give a model in the Hugging Face format")
    return parse_spec(settings)


def _differences(spec: ModelSpec, profile: Profile, shape: ModelShape) -> list[str]:
    counts = {
        "layers": (spec.layers, shape.layers),
        "attention heads": (spec.heads, shape.heads),
        "KV heads": (spec.kv_heads, shape.kv_heads),
    }
    if found := _unequal(counts):
        return found
    if len(spec.head_shapes) > 1:  # no profile is of such a model
        return ["layers with different head sizes or KV heads"]
    if spec.indexer:  # nor of this one
        return ["sparse attention"]
    # A profile records bytes. The model's are worked out in the precision that was profiled.
    value_bytes = 4 if shape.hidden_bytes == 4 * spec.hidden else 2
    flags = {flag.partition("=")[0] for flag in profile.worker_flags}
    kv_layout = spec.kv_layout(1, 1 if "--kv-cache-dtype" in flags else value_bytes)
    found = _unequal(
        {
            "bytes of hidden state a token": (spec.hidden * value_bytes, shape.hidden_bytes),
            "bytes of KV a token": (kv_layout.page_bytes, profile.kv_bytes_per_token),
        }
    )
    words = [word for flag in profile.worker_flags for word in flag.split("=")]
    quantization = dict(pairwise(words)).get("--quantization")
    weight_bytes = layer_bytes(spec, quantization, value_bytes) + spec.embedding_parameters * value_bytes
    if not math.isclose(weight_bytes, shape.weight_bytes, rel_tol=WEIGHT_TOLERANCE):
        found.append(f"{weight_bytes / 1e9:.3g} GB of weights, not {shape.weight_bytes / 1e9:.3g}")
    if spec.window != shape.window:
        found.append(f"a sliding window of {spec.window or 'none'}, not {shape.window or 'none'}")
    if (spec.experts is not None) != shape.has_experts:
        found.append("a mixture of experts, not dense" if spec.experts else "dense, not a mixture of experts")
    return found


def _unequal(sizes: dict[str, tuple[int, int]]) -> list[str]:
    return [f"{ours:,} {what}, not {theirs:,}" for what, (ours, theirs) in sizes.items() if ours != theirs]
