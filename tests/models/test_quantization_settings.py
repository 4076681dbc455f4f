"""From its settings alone, a quantised model is sized as its published files are, or refused by name."""

import json

import pytest

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.models.architectures import parse_spec
from pdserve.models.formats.settings import read_quantization
from pdserve.models.loading import prepare
from pdserve.models.loading.files import describe_model
from pdserve.models.shapes import SHAPES

H100, H200 = 81559 << 20, 143771 << 20
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(weights, **others):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}} | others


def modelopt(algorithm, *excluded):
    return {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": algorithm, "exclude_modules": excluded},
    }


def save(folder, shape, settings=None, modelopt_settings=None):
    config = SHAPES[shape] | ({"quantization_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(config))
    if modelopt_settings:  # as an editor on Windows saves it
        (folder / "hf_quant_config.json").write_text(json.dumps(modelopt_settings), encoding="utf-8-sig")
    return str(folder)


def prepare_for(folder, tp_size):
    model, workers = ModelConfig(folder, load_format="dummy"), [EngineConfig(tp_size=tp_size)]
    prepare.prepare_weights(model, describe_model(model), workers, SpeculationConfig())


KIMI = compressed(
    INT4, ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
)


@pytest.mark.parametrize(
    ("shape", "settings", "modelopt_settings", "flag", "gigabytes"),
    [
        ("20b-window", None, None, None, 13.74),
        ("120b-window", None, None, None, 65.16),
        ("671b", None, None, None, 693.7),  # 669.1 billion weights, their scales, and the embeddings
        ("671b", None, None, "fp8", 672.8),
        ("671b", None, None, "none", 1341.8),
        ("671b", KIMI, None, None, 401.8),  # only the 653.9 billion in routed experts take 4.5 bits
        ("8b", None, modelopt("FP8", "lm_head"), None, 9.08),
        ("8b", {"quant_algo": "FP8", "ignore": ["lm_head"]}, None, None, 9.08),
        ("8b", None, modelopt("NVFP4", "lm_head"), None, 6.03),
        ("8b", None, modelopt("NVFP4", "model.language_model.layers.*.self_attn*"), None, 7.96),
        ("8b", None, modelopt(None), None, 16.06),
        ("8b", GPTQ, None, None, 5.70),
        ("8b", GPTQ | {"dynamic": {"-:.*attn.*": {}}}, None, None, 7.69),
    ],
)
def test_sizes(tmp_path, shape, settings, modelopt_settings, flag, gigabytes):
    model = ModelConfig(
        save(tmp_path, shape, settings, modelopt_settings), load_format="dummy", quantization=flag
    )
    size = prepare.weight_bytes(model, describe_model(model).spec, None, on_gpu=True)
    assert size / 1e9 == pytest.approx(gigabytes, rel=2e-3)


@pytest.mark.parametrize(
    ("pattern", "ignored", "kept"),
    [
        ("gate", "mlp.gate", "mlp.gate_proj"),
        ("model.layers.1.mlp.gate", "mlp.gate", "mlp.gate_proj"),
        ("model.layers.*.self_attn", "self_attn.o_proj", "mlp.down_proj"),
        ("language_model.model.layers.1.mlp*", "mlp.experts.3.up_proj", "self_attn.q_proj"),
        ("re:.*shared_expert.*", "mlp.shared_experts.up_proj", "mlp.experts.0.up_proj"),
    ],
)
def test_ignore_lists_name_whole_modules(pattern, ignored, kept):
    settings = read_quantization(BLOCK_FP8 | {"modules_to_not_convert": [pattern]})
    assert not settings.scheme(f"model.layers.1.{ignored}") and settings.scheme(f"model.layers.1.{kept}")


def test_a_group_that_names_its_targets_comes_first():
    settings = compressed(INT4)
    fp8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
    settings["config_groups"]["group_1"] = {"targets": ["re:.*self_attn.*"], "weights": fp8}
    schemes = map(
        read_quantization(settings).scheme, ("model.layers.0.self_attn.q_proj", "model.layers.0.mlp.up_proj")
    )
    assert [scheme.format for scheme in schemes] == ["fp8", "int4"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes quantisation is not supported"),
        ({"bits": 4}, "names no quant_method"),
        (modelopt("W4A8_AWQ"), "ModelOpt W4A8_AWQ"),
        (compressed({"type": "int", "num_bits": 8, "strategy": "channel"}), "int8 quantisation by channel"),
        (compressed(INT4 | {"actorder": "group"}), "actorder: group"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(INT4, ignore=["re:("]), "bad value .*broken regular expression"),
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"bits": 8}, "8-bit GPTQ"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin layout"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "single modules"),
        (GPTQ | {"group_size": 0}, "groups of 0"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv layout"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, "e5m2"),
        (BLOCK_FP8 | {"weight_block_size": [128, 0]}, "bad value .*128 by 0"),
        (GPTQ | {"sym": "false"}, "sym is 'false', and must be true or false"),
        ({"quant_method": "awq", "zero_point": "no"}, "zero_point is 'no'"),
        ("fp8", "bad value"),
    ],
)
def test_refusals(settings, named):
    with pytest.raises(UsageError, match=named):
        parse_spec(SHAPES["8b"] | {"quantization_config": settings})


@pytest.mark.parametrize(
    ("shape", "settings", "card", "tp_size", "message"),
    [
        (
            "671b",
            None,
            H200,
            1,
            "need 646.* GiB on cuda:0.*them is --tp-size 2 --pp-size 3, or --tp-size 8 without",
        ),
        ("671b", None, H100, 8, "them is --tp-size 1 --pp-size 11, or --tp-size 16 without"),
        ("120b-window", None, 24 << 30, 2, "them is --tp-size 1 --pp-size 3, or --tp-size 4 without"),
        ("671b", None, 1 << 30, 1, "no layout holds all 646"),
    ],
)
def test_a_layout_that_cannot_work_names_one_that_can(
    monkeypatch, tmp_path, shape, settings, card, tp_size, message
):
    monkeypatch.setattr(prepare, "gpu_memory", lambda: [card] * 16)
    with pytest.raises(UsageError, match=message):
        prepare_for(save(tmp_path, shape, settings), tp_size)


@pytest.mark.parametrize(
    ("shape", "settings", "tp_size"),
    [("30b-a3b", BLOCK_FP8, 4), ("30b-a3b", BLOCK_FP8, 8), ("0.6b", BLOCK_FP8, 16), ("120b-window", None, 8)],
)
def test_a_layout_may_split_groups(monkeypatch, tmp_path, shape, settings, tp_size):
    monkeypatch.setattr(prepare, "gpu_memory", lambda: [H100] * 16)
    prepare_for(save(tmp_path, shape, settings), tp_size)


def test_modelopts_file_is_not_read_if_the_config_has_settings(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text("{")
    assert describe_model(ModelConfig(save(tmp_path, "8b", BLOCK_FP8), load_format="dummy")).spec.quantization


@pytest.mark.parametrize(
    ("file", "settings", "expected"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}, "gptq"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "awq"),
        ("config.json", SHAPES["8b"] | {"compression_config": compressed(INT4 | {"group_size": 64})}, "int4"),
        (
            "config.json",
            SHAPES["8b"] | {"quantization_config": {"quant_method": "AWQ", "group_size": 64}},
            "awq",
        ),
    ],
)
def test_settings_are_found_where_older_libraries_put_them(tmp_path, file, settings, expected):
    folder = save(tmp_path, "8b")
    (tmp_path / file).write_text(json.dumps(settings))
    spec = describe_model(ModelConfig(folder, load_format="dummy")).spec
    scheme = spec.quantization.scheme("model.layers.0.mlp.up_proj")
    assert (scheme.format, scheme.group) == (expected, 64)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": compressed(INT4, format="naive-quantized")}, "unpacked naive-quantized"),
        ({"num_experts_per_tok": 99}, "cannot choose 99 of 32 experts"),
        ({"sliding_window": -5}, "sliding_window is negative"),
    ],
)
def test_a_config_that_could_not_serve_is_refused_before_loading(changes, named):
    with pytest.raises(UsageError, match=named):
        parse_spec(SHAPES["20b-window"] | changes)
