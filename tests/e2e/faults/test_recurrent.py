"""Models with recurrent layers, through the split and its faults, against Transformers."""

import signal

import pytest
import torch

from pdserve.transfer.catalog import is_installed
from tests.e2e.faults.conftest import run
from tests.e2e.faults.rig import Rig, prompts_of
from tests.models.test_architectures import VARIANTS
from tests.support.cluster import generate_body, wait_for
from tests.support.models import Reference, make_model, random_prompt
from tests.transfer.peers import private_network

DRAFTS = ("--speculative-algorithm", "NGRAM", "--disable-adaptive-speculation")
END_OF_TURN = 2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            kind, overrides = VARIANTS[name]
            folder = make_model(tmp_path_factory.mktemp("recurrent"), kind, **overrides)
            made[name] = folder, Reference(folder)
        return made[name]

    return model


@pytest.fixture
def rig(models, request):
    folder, reference = models(getattr(request, "param", "qwen3.5"))
    for rig in run(Rig(folder, reference, "--skip-tokenizer-init"), request):
        rig.reference = reference
        yield rig


def ask(rig, prompt, count, **sampling):
    """Checks each sample's log-probabilities. Returns the first's tokens, and each one's cached tokens."""
    status, reply = rig.call("/generate", generate_body(prompt, count, **sampling) | {"return_logprob": True})
    assert status == 200, reply
    samples = reply if isinstance(reply, list) else [reply]
    for sample in samples:
        tokens, given = sample["output_ids"], sample["meta_info"]["output_token_logprobs"]
        right = rig.reference.logits(prompt + tokens[:-1])[len(prompt) - 1 :].log_softmax(-1)
        torch.testing.assert_close(
            torch.tensor([each[0] for each in given]), right[range(count), tokens], atol=2e-3, rtol=0
        )
    return samples[0]["output_ids"], [sample["meta_info"]["cached_tokens"] for sample in samples]


def test_hits_samples_drafts_and_preemption(rig):
    pool = ("--max-total-tokens", 512, "--num-reserved-decode-tokens", 0)
    host = ("--enable-hierarchical-cache", "--hicache-ratio", 16)
    _, decode = rig.start("prefill", "decode", flags=(*DRAFTS, *pool, *host))
    system = [*random_prompt("system", 70), END_OF_TURN]
    first, second = (system + random_prompt(name, 60) for name in ("first", "second"))
    reply, cached = ask(rig, first, 20)
    assert cached == [0]
    assert ask(rig, second, 5)[1] == [64]
    assert ask(rig, first + reply + random_prompt("next turn", 30), 5)[1] == [112]
    assert ask(rig, random_prompt("samples", 100), 8, n=3, temperature=1)[1] == [0, 80, 80]
    ask(rig, [7], 3)
    # With so few tokens to choose from, a reply repeats itself, and so some drafts are right.
    ask(rig, [5, 6] * 10, 60, logit_bias={"5": 100, "6": 100})
    counters = wait_for(lambda: (now := rig.about(decode)["counters"])["draft_tokens_accepted"] and now)
    assert counters["prompt_tokens_computed"] == 0
    rig.ask(prompts_of("crowd", 3, 60, 50), 110)
    wait_for(lambda: rig.counter("decode", "preemptions") + rig.counter("prefill", "preemptions"))
    ask(rig, random_prompt("evicts", 500), 2)
    assert ask(rig, first, 3)[1] == [112]
    wait_for(lambda: rig.counter("prefill", "host_pages_loaded"))
    rig.check_clean()
    assert rig.about(decode)["used_pages_by_kind"] == {"full": 0, "state": 0}


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["nemotron 3"], indirect=True)
def test_a_reply_survives_a_drain_to_more_ranks_and_then_a_kill(rig):
    flags = (*DRAFTS, "--disaggregation-transfer-backend", "tcp")
    _, old = rig.start("prefill", "decode", flags=flags)
    old.pace(0.05)
    streams = [rig.begin(prompt, 250) for prompt in prompts_of("moves", 3, 100, 37)]
    wide = rig.worker("decode", *flags, "--tp-size", 2)
    wide.pace(0.05)
    old.pace(0.2)
    rig.heal()
    old.send_signal(signal.SIGTERM)
    assert old.wait() == 0
    for stream in streams:
        stream.reach(len(stream.ids) + 5)
    assert rig.count(wide, "prompt_tokens_computed") == 0 < rig.count(wide, "tokens_generated")
    wide.kill()
    for stream in streams:
        stream.finish()
    wait_for(lambda: " leaves " in rig.router.log)
    rig.check_clean()


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["mooncake", "nixl"])
def test_state_crosses_each_library_from_two_ranks_to_one(models, transport):
    if not is_installed(transport):
        pytest.skip(f"{transport} is not installed")
    folder, reference = models("qwen3 next")
    flags = ("--skip-tokenizer-init", "--disaggregation-transfer-backend", transport)
    with private_network(), Rig(folder, reference, *flags) as rig:
        rig.reference = reference
        rig.router = rig.add_router()
        wait_for(lambda: rig.call("/health")[0])
        rig.worker("prefill", "--tp-size", 2)
        decode = rig.worker("decode")
        rig.heal()
        ask(rig, random_prompt("crosses", 150), 12)
        assert rig.count(decode, "prompt_tokens_computed") == 0 < rig.count(decode, "tokens_generated")
