"""One cache for the cluster, on real processes and against Transformers' log-probabilities."""

import signal
from pathlib import Path

import pytest

from pdserve.transfer.catalog import is_installed
from tests.conftest import SMALL_PAGES
from tests.engine.speculation.mtp_heads import model_with_head
from tests.models.compressed.models import make_v4
from tests.models.test_families import make_variant
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import Reference, make_model, random_prompt

PAGE = 16
PATIENT = ("--kv-fetch-timeout", 20)  # other tests share the cores
LONG_REPLY = 1000  # tokens: enough that a worker expects fetching their KV to beat computing it


def ask(cluster, reference, prompt, count=2, **extra):
    """The reply, whose log-probabilities must be Transformers', and the prompt tokens that were cached."""
    body = generate_body(prompt, count) | {"return_logprob": True} | extra
    status, reply = cluster.call("/generate", body)
    assert status == 200, reply
    tokens, info = reply["output_ids"], reply["meta_info"]
    right = reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(-1)
    found = [each[0] for each in info["output_token_logprobs"]]
    assert found == pytest.approx(right.max(-1).values.tolist(), abs=2e-3)
    return tokens, info["cached_tokens"]


def in_folder(path):
    return "--hicache-storage-backend", "file", "--hicache-storage-path", path


def entries(path):
    return sorted(each for each in Path(path).glob("pdserve-kv-v1/*/*") if each.suffix != ".tmp")


def flush(cluster):
    cluster.open("/flush_cache", {}).close()


def wait_until_stored(cluster):
    cluster.wait_clean()
    seen = []

    def is_steady():
        seen.append(cluster.counter(None, "storage_entries_written"))
        return seen[-1] and seen[-25:] == seen[-1:] * 25  # over five of the workers' reports

    wait_for(is_steady)


def test_a_next_turn_computes_only_its_new_tokens(tiny_model, tiny_reference):
    with Cluster.up(tiny_model, *SMALL_PAGES, *PATIENT) as cluster:
        prompt = random_prompt("turn", 200)
        turn = prompt + cluster.generate(prompt, LONG_REPLY) + random_prompt("more", 40)
        _, cached = ask(cluster, tiny_reference, turn)
        assert cached == (200 + LONG_REPLY - 1) // PAGE * PAGE  # a reply's last token has no KV
        fetched = cached - 200 // PAGE * PAGE
        wait_for(lambda: cluster.counter("prefill", "prompt_tokens_from_peers") == fetched)
        with cluster.open("/metrics") as response:
            lines = [line for line in response.read().decode().splitlines() if 'source="peer"' in line]
        assert sorted(float(line.split()[-1]) for line in lines) == [0, fetched]
        wait_for(lambda: cluster.call("/status")[1]["recent"]["cached_tokens"]["peer"] == fetched)
        assert ask(cluster, tiny_reference, turn, cache_salt="other")[1] == 0
        cluster.wait_clean()


def test_storage_outlives_a_worker_and_damage_costs_only_recomputation(tiny_model, tiny_reference, tmp_path):
    flags, prompt = (*SMALL_PAGES, *PATIENT, *in_folder(tmp_path)), random_prompt("stored", 20 * PAGE + 1)
    with Cluster() as cluster:
        cluster.add_router()
        first = cluster.add_worker(tiny_model, "null", *flags)
        cluster.wait_ready(1)
        stream = cluster.stream(prompt, 3000)
        next(stream)
        wait_for(lambda: len(entries(tmp_path)) >= 20)
        first.popen.kill()
        cluster.add_worker(tiny_model, "null", *flags)
        wait_for(lambda: cluster.counter(None, "prompt_tokens_from_storage") >= 20 * PAGE, 120)
        reply = next(each for each in stream if len(each) >= 2)
        stream.close()
        assert reply == tiny_reference.choices(prompt, reply)
        assert cluster.counter(None, "prompt_tokens_computed") < 20 * PAGE

        flush(cluster)
        assert ask(cluster, tiny_reference, prompt, cache_salt="other")[1] == 0
        assert ask(cluster, tiny_reference, prompt)[1] == 20 * PAGE
        flush(cluster)
        for path in entries(tmp_path):
            path.write_bytes(path.read_bytes()[:-4] + b"\xff" * 4)
        assert ask(cluster, tiny_reference, prompt)[1] == 0
        assert "is damaged: its checksum is wrong" in cluster.logs
        cluster.wait_clean()


@pytest.mark.slow
def test_a_frozen_donor_costs_one_timeout_and_a_drained_one_leaves_its_cache(tiny_model, tiny_reference):
    with Cluster() as cluster:
        cluster.add_router("--worker-timeout", 60)
        cluster.add_worker(tiny_model, "prefill", *SMALL_PAGES, "--kv-fetch-timeout", 4)
        decode = cluster.add_worker(tiny_model, "decode", *SMALL_PAGES, *PATIENT)
        cluster.wait_ready(2)
        turns = [each + cluster.generate(each, LONG_REPLY) for each in (random_prompt(n, 40) for n in "ab")]
        decode.popen.send_signal(signal.SIGSTOP)
        assert ask(cluster, tiny_reference, turns[0], count=1)[1] == 2 * PAGE
        decode.popen.send_signal(signal.SIGCONT)
        decode.popen.terminate()
        assert decode.popen.wait(60) == 0
        assert ask(cluster, tiny_reference, turns[1], count=1)[1] == (40 + LONG_REPLY - 1) // PAGE * PAGE
        cluster.wait_clean()


@pytest.mark.soak
def test_stored_pages_follow_the_weights_and_a_drain_stores_the_last_of_them(tmp_path):
    old, new = (make_model(tmp_path / str(seed), seed=seed) for seed in range(2))
    flags = ("--skip-tokenizer-init", *SMALL_PAGES, *PATIENT, *in_folder(tmp_path / "kv"))
    prompt = random_prompt("weights", 100 * PAGE + 1)
    with Cluster() as cluster:
        cluster.add_router()
        worker = cluster.add_worker(old, "null", *flags)
        cluster.wait_ready(1)
        cluster.generate(prompt, 1)
        worker.popen.terminate()
        assert (worker.popen.wait(60), len(entries(tmp_path / "kv"))) == (0, 100)
        wait_for(lambda: not cluster.workers())
        cluster.add_worker(old, "null", *flags)
        cluster.wait_ready(1)
        for folder, cached in ((new, 0), (old, 100 * PAGE)):
            assert cluster.call("/update_weights_from_disk", {"model_path": str(folder)})[0] == 200
            assert ask(cluster, Reference(folder), prompt)[1] == cached


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "flags"),
    [
        ("qwen3.5", "--tp-size 2", "--speculative-algorithm NEXTN"),
        ("gpt-oss", "--pp-size 2", ""),
        ("deepseek v3", "--tp-size 2 --attn-dp-size 2 --ep-size 2", ""),
        soak("deepseek v3", "--tp-size 2", "--disaggregation-transfer-backend tcp"),
        soak("deepseek v3.2", "--pp-size 2", "--disaggregation-transfer-backend nixl"),
        soak("deepseek v4", "--tp-size 2", "--disaggregation-transfer-backend mooncake"),
        soak(
            "nemotron 3", "--tp-size 2 --pp-size 2", "--enable-hierarchical-cache --radix-eviction-policy lfu"
        ),
        soak("gemma 4", "--tp-size 2", ""),
        soak("gemma 3", "", "--model-impl transformers"),
    ],
)
def test_every_kind_of_cache_crosses_between_unequal_layouts(family, layout, flags, tmp_path):
    """Recurrent state and a head's regions; windows; latent, sparse and compressed KV."""
    for transport in {"nixl", "mooncake"}.intersection(flags.split()):
        if not is_installed(transport):
            pytest.skip(f"needs {transport}: scripts/install-transports")
    if "NEXTN" in flags:
        made = model_with_head(tmp_path, family, vocab_size=512)
        folder, reference = made.target, made.reference
    else:
        path = tmp_path / "model"
        folder = make_v4(path) if family == "deepseek v4" else make_variant(path, family)
        reference = Reference(folder)
    flags = ("--skip-tokenizer-init", *SMALL_PAGES, *PATIENT, *in_folder(tmp_path / "kv"), *flags.split())
    workers, cached = 3 if "--attn-dp-size" in layout else 2, 12 * PAGE
    with Cluster() as cluster:
        cluster.add_router("--policy", "round_robin")
        cluster.add_worker(folder, "null", *flags)
        cluster.add_worker(folder, "null", *layout.split(), *flags)
        cluster.wait_ready(workers)
        for number in range(workers):  # each round starts one worker further on
            prompt = random_prompt(number, cached + 12)
            hits = [ask(cluster, reference, prompt)[1] for _ in range(workers)]
            assert hits == [0] + [cached] * (workers - 1)
            wait_until_stored(cluster)
            flush(cluster)
            cluster.generate([5], 1)
            assert ask(cluster, reference, prompt)[1] == cached
            for _ in range(workers - 1):
                cluster.generate([5], 1)

        def sources():
            counted = [worker["counters"] for worker in cluster.workers()]
            return [
                (each["prompt_tokens_from_peers"], each["prompt_tokens_from_storage"]) for each in counted
            ]

        wait_for(lambda: sources() == [((workers - 1) * cached, cached)] * workers, what=sources)
        cluster.wait_clean()
