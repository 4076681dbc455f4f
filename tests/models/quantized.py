"""Quantised copies of a checkpoint, written by compressed-tensors and Transformers where they can."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests.support.models import edit_config


class Writer(NamedTuple):
    settings: dict
    quantize: Callable  # from a matrix to its tensors by suffix, and the matrix that they stand for
    settings_file: str | None = None  # if they are not in config.json


def _calibrate(weight, args):
    """Scales and zero points from each group's range, as llm-compressor's default observer finds them."""
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    if args.strategy == "tensor":
        rows = len(weight)
    padded = F.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.view(len(padded) // rows, rows, -1, columns)
    overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    return scale, zero, overall


def compressed(layout, **weights):
    args = ct.QuantizationArgs(**weights)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=args, format=layout)
    config = ct.QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, ignore=["lm_head"], quantization_status="compressed"
    )

    def quantize(weight):
        scale, zero, overall = _calibrate(weight, args)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        state |= {} if overall is None else {"weight_global_scale": overall}
        tensors = BaseCompressor.get_value_from_registry(layout).compress(state, scheme)
        return tensors, ct.fake_quantize(weight, scale, zero, args, global_scale=overall)

    return Writer(config.model_dump(mode="json"), quantize)


def transformers_fp8(block, scale_format="float"):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def quantize(weight):
        rows, columns = weight.shape  # it takes only whole blocks, but DeepSeek's files have partial ones
        padded = F.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
        values, scales = operation.convert({"x.weight": padded}).values()
        restored = values.float() * torch.kron(scales.float(), torch.ones(block))
        return {"weight": values[:rows, :columns], "weight_scale_inv": scales}, restored[:rows, :columns]

    return Writer(config.to_dict(), quantize)


def _modelopt(algorithm, writer, rename):
    def quantize(weight):
        tensors, restored = writer.quantize(weight)
        return rename(tensors) | {"input_scale": torch.tensor(0.5)}, restored

    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    return Writer(
        {"producer": {"name": "modelopt"}, "quantization": settings}, quantize, "hf_quant_config.json"
    )


def _words(nibbles):
    """Eight adjacent columns in each int32, the first one lowest."""
    return (nibbles.long().unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def _unsigned_int4(weight, group, symmetric):
    strategy = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    args = ct.QuantizationArgs(num_bits=4, symmetric=symmetric, **strategy)
    scale, zero, _ = _calibrate(weight, args)
    scale = scale.half().float()
    values = ct.quantize(weight, scale, zero, args)
    return values + 8, zero + 8, scale.half(), ct.fake_quantize(weight, scale, zero, args)


def awq(group):
    def quantize(weight):
        values, zeros, scales, restored = _unsigned_int4(weight, group, symmetric=False)
        order = torch.tensor(AutoAWQConverter.AWQ_REVERSE_ORDER).argsort()
        values, zeros = (
            _words(each.T.unflatten(1, (-1, 8))[..., order].flatten(1)) for each in (values, zeros)
        )
        return {"qweight": values, "qzeros": zeros, "scales": scales.T}, restored

    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    return Writer(settings, quantize)


def gptq(group, symmetric, layout="gptq"):
    def quantize(weight):
        values, zeros, scales, restored = _unsigned_int4(weight, group, symmetric)
        groups = torch.arange(weight.shape[1], dtype=torch.int32) // (weight.shape[1] // scales.shape[1])
        zeros = _words(zeros.T - (1 if layout == "gptq" else 0))
        return {"qweight": _words(values).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, restored

    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric, "desc_act": False}
    return Writer(settings | {"checkpoint_format": layout}, quantize)


def writers(group, block):
    """Every format, with int4 groups and fp8 blocks of these sizes."""
    fp8, fp4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
    int4 = {"num_bits": 4, "strategy": "group", "group_size": group}
    e4m3, e8m0 = ({"scale_dtype": each, "zp_dtype": each} for each in (torch.float8_e4m3fn, torch.uint8))
    by_tensor = compressed("float-quantized", **fp8, strategy="tensor")
    nvfp4 = compressed("nvfp4-pack-quantized", **fp4, **e4m3, strategy="tensor_group", group_size=16)

    def as_modelopt(tensors):
        overall = 1 / tensors["weight_global_scale"].reshape(())
        return {
            "weight": tensors["weight_packed"],
            "weight_scale": tensors["weight_scale"],
            "weight_scale_2": overall,
        }

    return {
        "fp8 by channel": compressed("float-quantized", **fp8, strategy="channel"),
        "modelopt fp8": _modelopt("FP8", by_tensor, dict),
        "block fp8": transformers_fp8((block, block)),
        "block fp8 with ue8m0 scales": transformers_fp8((block, block), "ue8m0"),
        "compressed-tensors block fp8": compressed(
            "float-quantized", **fp8, strategy="block", block_structure=[block, block]
        ),
        "mxfp4": compressed("mxfp4-pack-quantized", **fp4, **e8m0, strategy="group", group_size=32),
        "nvfp4": nvfp4,
        "modelopt nvfp4": _modelopt("NVFP4", nvfp4, as_modelopt),
        "int4": compressed("pack-quantized", **int4),
        "int4 with zero points": compressed("pack-quantized", **int4, symmetric=False),
        "int4 by channel": compressed("pack-quantized", num_bits=4, strategy="channel", symmetric=False),
        "awq": awq(group),
        "gptq": gptq(group, symmetric=True),
        "gptq with zero points": gptq(group, symmetric=False),
        "gptq v2 by channel": gptq(-1, symmetric=False, layout="gptq_v2"),
    }


def is_projection(name):
    return "_proj" in name and "per_layer" not in name


def quantize_model(folder, target, writer, wanted=is_projection):
    """Write the copy, and return the weights that it stands for."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors"))
    stored, restored = {}, load_file(Path(folder) / "model.safetensors")
    for name, weight in restored.items():
        if weight.ndim == 2 and name.endswith(".weight") and wanted(name):
            tensors, restored[name] = writer.quantize(weight.float())
            stored |= {name.removesuffix("weight") + suffix: each for suffix, each in tensors.items()}
        else:
            stored[name] = weight
    save_file({name: each.contiguous() for name, each in stored.items()}, Path(target) / "model.safetensors")
    if writer.settings_file:
        (Path(target) / writer.settings_file).write_text(json.dumps(writer.settings))
    else:
        edit_config(target, quantization_config=writer.settings)
    return restored
