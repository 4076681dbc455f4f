"""Workers of several ranks, as real processes, against Transformers."""

import itertools
import signal

import psutil
import pytest
import torch

from pdserve.transfer.catalog import is_installed
from tests.conftest import SMALL_PAGES
from tests.models.test_architectures import VARIANTS
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import SMOL, Reference, make_model, random_prompt

PROMPTS = [random_prompt("ranks", length) for length in (1, 16, 33, 150)]
BARE = ("--skip-tokenizer-init", *SMALL_PAGES)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def two_heads(tmp_path_factory):
    """Two KV heads, biases, and a vocabulary that no size divides."""
    return make_model(
        tmp_path_factory.mktemp("two-heads"), attention_bias=True, mlp_bias=True, vocab_size=515
    )


def assert_split_output(cluster, reference, prompts=PROMPTS):
    assert cluster.generate_all(prompts, 12) == [reference.greedy(prompt, 12) for prompt in prompts]
    cluster.wait_clean()
    wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
    assert cluster.counter("decode", "prompt_tokens_computed") == 0


def listening_hosts(process):
    family = [process, *process.children(recursive=True)]
    sockets = [each for member in family for each in member.net_connections("tcp") if each.status == "LISTEN"]
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets}


def sizes(prefill, decode):
    return "--prefill-tp-size", prefill, "--decode-tp-size", decode


@pytest.mark.slow
def test_unequal_sizes_with_logprobs_and_sampling(two_heads):
    reference, prompt = Reference(two_heads), PROMPTS[-1]
    with Cluster.up(two_heads, *BARE, *sizes(2, 1)) as cluster:
        assert_split_output(cluster, reference)
        assert listening_hosts(psutil.Process(cluster.workers("prefill")[0]["pid"])) == {"127.0.0.1"}
        body = generate_body(prompt, 6, temperature=1, frequency_penalty=1)
        meta = cluster.call("/generate", body | {"return_logprob": True, "logprob_start_len": 0})[1][
            "meta_info"
        ]
    scored = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    tokens = [token for _, token, _ in scored]
    expected = reference.logits(prompt[:1] + tokens[:-1]).log_softmax(-1)[torch.arange(len(tokens)), tokens]
    assert [value for value, _, _ in scored] == pytest.approx(expected.tolist(), abs=1e-3)


@slow
def test_every_pair_of_sizes(two_heads):
    """All nine pairs from six workers: the others are frozen until the router passes them over."""
    reference, patient = Reference(two_heads), ("--transfer-timeout", 300, "--rank-timeout", 300)
    with Cluster() as cluster:
        cluster.add_router("--worker-timeout", 2)
        workers = {
            (role, size): cluster.add_worker(two_heads, role, *BARE, "--tp", size, *patient)
            for role in ("prefill", "decode")
            for size in (1, 2, 4)
        }
        cluster.wait_ready(workers=6)
        for pair in itertools.product((1, 2, 4), repeat=2):
            chosen = {workers[key].pid for key in zip(("prefill", "decode"), pair, strict=True)}
            for worker in workers.values():
                worker.popen.send_signal(signal.SIGCONT if worker.pid in chosen else signal.SIGSTOP)
            wait_for(lambda: {w["pid"] for w in cluster.workers() if w["state"] == "ready"} == chosen)  # noqa: B023
            cluster.wait_ready(workers=2)
            assert_split_output(cluster, reference, [random_prompt(pair, length) for length in (7, 16, 150)])


@slow
@pytest.mark.parametrize("transport", ["tcp", "mooncake", "nixl"])
def test_unequal_sizes_on_the_other_transports(two_heads, transport):
    if not is_installed(transport):
        pytest.skip(f"{transport} is not installed")
    with Cluster.up(
        two_heads, *BARE, *sizes(1, 2), "--disaggregation-transfer-backend", transport
    ) as cluster:
        assert_split_output(cluster, Reference(two_heads))


@slow
@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("mistral with a window", ()),
        ("qwen2", ()),
        ("qwen3", ()),
        ("qwen3 moe", (*sizes(4, 1), "--ep-size", 2)),
        ("mixtral", sizes(1, 2)),
        ("gpt-oss", sizes(2, 1)),
        ("deepseek v2 lite", ()),
        ("deepseek v3", (*sizes(2, 2), "--ep-size", 2)),
    ],
    ids=str,
)
def test_each_architecture_split(tmp_path, variant, flags):
    kind, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, kind, **overrides)
    with Cluster.up(folder, *BARE, *flags) as cluster:
        assert_split_output(cluster, Reference(folder))


@slow
def test_the_real_model_on_three_ranks(smol_reference):
    prompts = [[504, 3575, 282, 4649, 314], [6403, 1980, 253, 655, 28] * 7]
    with Cluster() as cluster:
        cluster.add_router()
        cluster.add_worker(SMOL, "prefill", *SMALL_PAGES, "--tp", 3)
        cluster.add_worker(SMOL, "decode", *SMALL_PAGES, "--cpu-threads", 1)
        cluster.wait_ready(workers=2)
        assert_split_output(cluster, smol_reference, prompts)


@slow
def test_a_dead_rank_fails_its_worker_and_the_reply_goes_on(two_heads):
    with Cluster() as cluster:
        cluster.add_router()
        cluster.add_worker(two_heads, "prefill", *BARE)
        decode = cluster.add_worker(two_heads, "decode", *BARE, "--tp", 2)
        cluster.wait_ready(workers=2)
        [rank] = psutil.Process(decode.pid).children()
        stream = cluster.stream(PROMPTS[2], 400)
        next(reply for reply in stream if len(reply) > 5)
        rank.kill()
        assert decode.popen.wait(10) == 1
        assert list(stream)[-1] == Reference(two_heads).greedy(PROMPTS[2], 400)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "size"), [("qwen3", "--prefill-pp-size"), ("deepseek v3", "--prefill-tp-size")]
)
def test_two_ranks_on_one_gpu(tmp_path, variant, size):
    kind, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, kind, **overrides)
    one_card = ("--device", "cuda", "--gpu-id-step", 0, "--dtype", "float32", "--max-total-tokens", 2048)
    with Cluster.up(
        folder, *BARE, size, 2, *one_card, "--mem-fraction-static", 0.02, "--max-running-requests", 4
    ) as cluster:
        assert_split_output(cluster, Reference(folder))


@pytest.mark.gpu
def test_nccl_collectives_are_captured_in_graphs(two_heads, monkeypatch):
    from pdserve.common.layout import Shard
    from pdserve.models.group import Groups, connect
    from tests.engine.driving import replies, start_engine

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")  # as a worker does before it connects its ranks
    group, captured = connect(torch.distributed.HashStore(), Shard(0, 1), "nccl"), []
    reduce = group.all_reduce
    group.all_reduce = lambda tensor: (
        captured.append(torch.cuda.is_current_stream_capturing()),
        reduce(tensor),
    )[1]
    engine = start_engine(two_heads, "cuda", group=Groups(attention=group, stage=group))
    assert any(captured)
    assert listening_hosts(psutil.Process()) <= {"127.0.0.1", "::1"}
    captured.clear()
    assert replies(engine, PROMPTS[:2], 12) == [
        Reference(two_heads).greedy(prompt, 12) for prompt in PROMPTS[:2]
    ]
    assert not captured  # every step was a replay
