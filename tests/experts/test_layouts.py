"""Which sizes are refused, what `pdserve up` gives each pool, and one rank of a layout by itself."""

import json

import pytest
import torch

from pdserve.cli.launch.layouts import SizesByPool, lay_out
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.kernels.dispatch import TokenRoutes
from pdserve.kernels.reference.backend import ReferenceKernels
from pdserve.models.architectures import parse_spec
from pdserve.models.experts.sizes import check_layout, rank_share
from pdserve.models.experts.stand_in import StandInExchange, StandInGroup
from pdserve.models.loading.files import describe_model
from pdserve.models.loading.layouts import check_topology
from pdserve.models.loading.prepare import prepare_weights, weight_bytes
from pdserve.models.shapes import SHAPES
from tests.bench.test_engine import run
from tests.engine.driving import start_engine
from tests.experts.test_dispatch import sizes
from tests.models.test_families import make_variant


@pytest.mark.parametrize(
    ("shape", "settings", "remedy"),
    [
        ("8b", sizes(2, 2, 1), "--attn-dp-size is for mixtures of experts"),
        ("671b", sizes(8, 3, 8), "give --attn-dp-size 4, or --tp-size 9"),
        ("671b", sizes(72, 72, 72), "give --ep-num-redundant-experts 32"),
        ("671b", sizes(72, 24, 72, 32), "each attention set has 3 ranks, and .* use one of 1, 2, 4"),
        ("671b", sizes(72, 72, 8), "give --ep-size 72"),
        ("671b", sizes(8, 8, 1) | {"enable_eplb": True}, "nothing to balance"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(shape, settings, remedy):
    with pytest.raises(UsageError, match=remedy):
        check_layout(parse_spec(SHAPES[shape]), EngineConfig(**settings))


def test_a_layout_that_lacks_only_spare_slots_is_offered_no_other():
    with pytest.raises(UsageError, match=r"give --ep-num-redundant-experts 32$"):
        check_topology(parse_spec(SHAPES["671b"]), EngineConfig(**sizes(72, 72, 72)))


def test_a_deepseek_decode_rank_has_all_attention_and_four_experts_a_layer():
    spec, config, model = (
        parse_spec(SHAPES["671b"]),
        EngineConfig(**sizes(72, 72, 72, 32)),
        ModelConfig("671b"),
    )
    check_layout(spec, config)
    assert 28e9 < weight_bytes(model, spec, None, True) * rank_share(model, spec, config) < 31e9


def test_each_pool_takes_its_own_sizes_and_what_fits_of_the_shared_ones():
    shared = EngineConfig(**sizes(8, 1, 8, 8), enable_dp_attention=True, dp_size=4, enable_eplb=True)
    given = SizesByPool(prefill_tp_size=1, prefill_pp_size=2, decode_attn_dp_size=8)
    workers = lay_out(shared, given, ["prefill", "decode", "null"])
    assert [(w.pp_size, w.tp_size, w.attn_dp_size, w.ep_size, w.enable_eplb) for w in workers] == [
        (2, 1, 1, 1, False),
        (1, 8, 8, 8, True),
        (1, 8, 4, 8, True),
    ]
    with pytest.raises(UsageError, match="--decode-attn-dp-size is given, but no decode worker"):
        lay_out(shared, given, ["prefill"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_variant(tmp_path_factory.mktemp("deepseek"), "deepseek v3")


def test_one_rank_reports_the_bytes_that_the_network_would_carry(model, tmp_path):
    layout = f"--model {model} --skip-tokenizer-init --tp-size 6 --attn-dp-size 6 --ep-size 6"
    output = run(f"{layout} --single-rank --row 4x20/3 --row 1x40/1 --json {tmp_path}/out.json").output
    assert "THE NETWORK IS LEFT OUT" in output and "output tok/s" in output and "input tok/s" in output
    decode, prefill = json.loads((tmp_path / "out.json").read_text())["rows"]
    # Two layers send five ranks a row for each token: 64 floats, and on the way out 3 slots and 3 weights.
    both_ways = 2 * (2 * 64 * 4 + 32)
    assert (decode["steps"], decode["network_bytes_per_step"]) == (2, 5 * 4 * both_ways)
    assert 40 * both_ways < prefill["network_bytes_per_step"] < 3 * 40 * both_ways
    with pytest.raises(UsageError, match="add --single-rank"):
        run(f"{layout} --row 4x20/3")


@pytest.mark.parametrize("is_fp8", [False, True])
def test_the_stand_in_for_nixl_delivers_and_returns_each_choice_once(is_fp8):
    group, x, weights = StandInGroup(4), torch.randn(5, 256), torch.rand(5, 3)
    exchange = StandInExchange(group, ReferenceKernels().dispatch, 2, 3, 8, x)
    (values, scales, counts), sent, _ = exchange.dispatch(x, TokenRoutes(None, weights, None, None), is_fp8)
    assert counts.sum() == 15 and counts.min() > 0
    results = values.float() * scales.repeat_interleave(128, 2) if is_fp8 else values
    for slot, count in enumerate(counts):
        results[slot, count:] = torch.nan
    total, _ = exchange.combine(results, sent)
    torch.testing.assert_close(
        total, weights.sum(1, keepdim=True) * x, rtol=0.07 if is_fp8 else 1e-5, atol=1e-3
    )
    assert group.sent_bytes == 15 * ((256 + 8 if is_fp8 else 1024) + 1024) * 3 // 4


def test_nixl_is_refused_by_name_where_it_cannot_run(model):
    with pytest.raises(UsageError, match="nixl needs a hidden size among"):
        start_engine(model, moe_a2a_backend="nixl")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tp_size": 8, "attn_dp_size": 8}, r"needs --ep-size 8, .* works is .*--ep-size 8"),
        ({"tp_size": 16, "attn_dp_size": 16, "ep_size": 6}, r"works is --tp-size 16 .*--ep-size 16"),
        ({"tp_size": 8, "attn_dp_size": 4, "ep_size": 8, "single_rank": True}, "sets of one rank"),
        ({"device": "cpu"}, "needs a GPU; and --dtype bfloat16"),
    ],
)
def test_nixl_is_refused_before_any_weights_are_fetched(settings, named):
    model, worker = ModelConfig("671b"), EngineConfig(moe_a2a_backend="nixl", **settings)
    with pytest.raises(UsageError, match=named):
        prepare_weights(model, describe_model(model), [worker], SpeculationConfig())
