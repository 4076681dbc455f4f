"""Which matrices of a checkpoint are quantised, and how. It has no tensors, so it needs no torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pdserve.common.errors import UsageError

# By format: the bits of a weight, and the bytes of a group's scale.
FORMAT_SIZES = {
    "fp8": (8, 4),
    "block fp8": (8, 4),
    "mxfp4": (4, 1),
    "nvfp4": (4, 1),
    "int4": (4, 2),
    "awq": (4, 2),
    "gptq": (4, 2),
}
EVERY_MATRIX = ".*"
# A checkpoint with a vision tower has one of these in place of the text model's "model.", as has Nemotron.
TEXT_MODEL_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")


@dataclass(frozen=True)
class Scheme:
    format: str
    group: int | None = None  # adjacent inputs that share a scale; None is the whole row
    block_rows: int = 1  # rows that share that scale in the checkpoint
    has_zero_points: bool = False
    zero_offset: int = 0  # the original GPTQ format stores each zero point less one

    @property
    def bits(self) -> int:
        return FORMAT_SIZES[self.format][0]

    @property
    def bytes_per_weight(self) -> float:
        """In memory, with the scales and zero points."""
        scale = FORMAT_SIZES[self.format][1] + self.has_zero_points
        return self.bits / 8 + (scale / self.group if self.group else 0)


@dataclass(frozen=True)
class Quantization:
    rules: tuple[tuple[str, Scheme], ...]  # a regular expression for matrices' names; the first match counts
    ignored: str | None = None  # a regular expression for those that were left in 16 bits

    def rule(self, matrix: str) -> Scheme | None:
        """How this matrix is stored if it is quantised at all. When loading, the files say whether it is."""
        return next((scheme for targets, scheme in self.rules if _matches(re.compile(targets), matrix)), None)

    def scheme(self, matrix: str) -> Scheme | None:
        """How this matrix is stored, by the settings alone."""
        return None if self._ignored and _matches(self._ignored, matrix) else self.rule(matrix)

    @cached_property
    def _ignored(self) -> re.Pattern[str] | None:
        return re.compile(self.ignored) if self.ignored else None


def _matches(pattern: re.Pattern[str], matrix: str) -> bool:
    return any(pattern.match(matrix.replace("model.", prefix, 1)) for prefix in TEXT_MODEL_PREFIXES)


def _any_of(patterns: Iterable[str] | None) -> str:
    """One expression for a list of `re:` expressions, and of names with `*` that stand for whole modules."""
    expressions = []
    for pattern in patterns or ():
        if pattern == "Linear":  # a class of torch, where the others are names
            expressions.append(EVERY_MATRIX)
        elif pattern.startswith("re:"):
            expressions.append(pattern.removeprefix("re:"))
        else:
            anywhere = "" if pattern.startswith(TEXT_MODEL_PREFIXES) else r"(.*\.)?"
            expressions.append(anywhere + re.escape(pattern.rstrip(".")).replace(r"\*", ".*") + r"(\.|$)")
    joined = "|".join(f"(?:{expression})" for expression in expressions)
    try:
        re.compile(joined)
    except re.error as error:
        raise ValueError(f"a list of modules has a broken regular expression: {error}") from None
    return joined


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"this checkpoint's {what} is not supported: use its 16-bit version, or one in symmetric fp8, "
        "MXFP4, NVFP4 or int4 (docs/quantization.md lists the formats)"
    )


def _switch(settings: dict[str, Any], name: str) -> bool:
    """A setting that is true by default. The text "false" would count as true."""
    if (value := settings.get(name)) not in (None, True, False):
        raise ValueError(f"{name} is {value!r}, and must be true or false")
    return value is None or bool(value)


def _uniform(scheme: Scheme, ignored: Iterable[str] | None) -> Quantization:
    return Quantization(((EVERY_MATRIX, scheme),), _any_of(ignored))


def _block_fp8(block: list[int]) -> Scheme:
    rows, columns = map(int, block)
    if min(rows, columns) < 1:
        raise ValueError(f"fp8 blocks cannot be {rows} by {columns}")
    return Scheme("block fp8", columns, rows)


def _int4_group(size: int | None) -> int | None:
    if size is None or size == -1:
        return None
    if size < 8 or size % 8:
        raise _refusal(f"int4 quantisation in groups of {size}")
    return int(size)


def _fp8(settings: dict[str, Any]) -> Quantization:
    if "e4m3" not in (element := settings.get("fmt") or "e4m3"):
        raise _refusal(f"fp8 quantisation in {element}")
    block = settings.get("weight_block_size")
    ignored = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
    return _uniform(_block_fp8(block) if block else Scheme("fp8"), ignored)


def _mxfp4(settings: dict[str, Any]) -> Quantization:
    rule = _any_of(["experts"]), Scheme("mxfp4", 32)
    return Quantization((rule,), _any_of(settings.get("modules_to_not_convert")))


# The files in which some libraries keep their settings, and the method that each implies.
SETTINGS_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
AUTOAWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def _modelopt(settings: dict[str, Any]) -> Quantization | None:
    settings = settings.get("quantization") or settings  # hf_quant_config.json nests them
    algorithm, ignored = settings.get("quant_algo"), settings.get("exclude_modules") or settings.get("ignore")
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return _uniform(Scheme("fp8"), ignored)
    if algorithm == "NVFP4":
        return _uniform(Scheme("nvfp4", int(settings.get("group_size") or 16)), ignored)
    if algorithm:
        raise _refusal(f"ModelOpt {algorithm} quantisation")
    return None  # only its KV cache was calibrated


def _compressed_scheme(weights: dict[str, Any]) -> Scheme:
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    group, symmetric = weights.get("group_size"), _switch(weights, "symmetric")
    strategy = weights.get("strategy") or ("group" if group else "tensor")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _refusal("quantisation with reordered columns (actorder: group)")
    if kind == "int4" and strategy in ("group", "channel"):
        return Scheme("int4", _int4_group(group), has_zero_points=not symmetric)
    if kind == "float8" and symmetric and strategy in ("tensor", "channel"):
        return Scheme("fp8")
    if kind == "float8" and symmetric and strategy == "block":
        return _block_fp8(weights["block_structure"])
    if kind == "float4" and symmetric and (strategy, group) in (("tensor_group", 16), ("group", 32)):
        return Scheme("nvfp4", 16) if group == 16 else Scheme("mxfp4", 32)
    raise _refusal(f"{'' if symmetric else 'asymmetric '}{kind} quantisation by {strategy}")


def _rotates_activations(transforms: dict[str, Any] | None) -> bool:
    """A rotation of weights alone is already in the stored values, so it needs no support."""
    schemes = ((transforms or {}).get("config_groups") or {}).values()
    places = {each.get("location") for scheme in schemes for each in scheme.get("apply") or [{}]}
    return not places <= {"weight_input", "weight_output"}


def _compressed_tensors(settings: dict[str, Any]) -> Quantization | None:
    if _rotates_activations(settings.get("transform_config")):
        raise _refusal("rotation of activations (transform_config)")
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"{sparse} compression")
    if "marlin" in str(settings.get("format")):
        raise _refusal(f"{settings['format']} layout")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    for group in groups:
        layout = group.get("format") or settings.get("format")
        is_int4 = (group["weights"].get("type", "int"), group["weights"].get("num_bits")) == ("int", 4)
        if is_int4 and layout in ("naive-quantized", "int-quantized"):
            raise _refusal(f"int4 quantisation in the unpacked {layout} layout")
    groups.sort(key=lambda group: "Linear" in group.get("targets", ["Linear"]))  # names come before classes
    rules = [
        (_any_of(each.get("targets", ["Linear"])), _compressed_scheme(each["weights"])) for each in groups
    ]
    return Quantization(tuple(rules), _any_of(settings.get("ignore"))) if rules else None


def _awq(settings: dict[str, Any]) -> Quantization:
    settings = {AUTOAWQ_NAMES.get(name, name): value for name, value in settings.items()}
    bits, version = settings.get("bits", 4), str(settings.get("version") or "gemm").lower()
    if bits != 4 or version != "gemm":
        raise _refusal(f"{bits}-bit AWQ quantisation in the {version} layout")
    scheme = Scheme("awq", _int4_group(settings.get("group_size", 128)), 1, _switch(settings, "zero_point"))
    return _uniform(scheme, settings.get("modules_to_not_convert"))


def _gptq(settings: dict[str, Any]) -> Quantization:
    bits, layout = (
        settings.get("bits", 4),
        settings.get("checkpoint_format") or settings.get("format") or "gptq",
    )
    if bits != 4 or layout not in ("gptq", "gptq_v2"):
        raise _refusal(f"{bits}-bit GPTQ quantisation in the {layout} layout")
    group, overrides = _int4_group(settings.get("group_size", 128)), settings.get("dynamic") or {}
    if group and settings.get("desc_act") and not settings.get("static_groups"):
        raise _refusal("GPTQ quantisation with reordered columns (desc_act)")
    if not all(pattern.startswith("-:") for pattern in overrides):  # these only leave modules out
        raise _refusal("GPTQ quantisation with settings for single modules (dynamic)")
    scheme = Scheme("gptq", group, 1, not _switch(settings, "sym"), int(layout == "gptq"))
    return _uniform(scheme, [f"re:{pattern.removeprefix('-:')}" for pattern in overrides])


READERS = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}


def read_quantization(settings: dict[str, Any] | None) -> Quantization | None:
    """From config.json's `quantization_config`, or from one of `SETTINGS_FILES`."""
    if not settings:
        return None
    is_modelopt = "quant_algo" in (settings.get("quantization") or settings)
    method = (settings.get("quant_method") or ("modelopt" if is_modelopt else "")).lower()
    if method not in READERS:
        raise _refusal(f"{method} quantisation" if method else "quantisation, which names no quant_method,")
    return READERS[method](settings)
