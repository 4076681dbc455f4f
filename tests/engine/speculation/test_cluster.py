"""Real workers that draft: what crosses the hand-off, and what they report."""

import signal

import pytest

from pdserve.transfer.catalog import is_installed
from tests.e2e.faults.rig import Rig
from tests.engine.speculation.driving import expected_drafts, prompt_of
from tests.engine.speculation.heads import random_head
from tests.support.cluster import wait_for
from tests.support.models import SMOL, make_model

slow = pytest.mark.slow
ALWAYS = ("--speculative-num-draft-tokens", 3, "--disable-adaptive-speculation")
SHARED = prompt_of("shared", 150)
# One token, a full page, several chunks; then pages that both sides have, and a tail of one token.
PROMPTS = [prompt_of(0, 1), prompt_of(0, 16), SHARED, SHARED[:64] + prompt_of(0, 20), SHARED[:33]]


def flags(algorithm, path):
    return "--speculative-algorithm", algorithm, *(("--speculative-draft-model-path", path) if path else ())


@pytest.fixture
def rig(models):
    with Rig(models.target, models.reference, "--skip-tokenizer-init") as made:
        yield made
        print(made.logs)


def first_drafts(rig, worker, count=5):
    """For each of `PROMPTS`, the first chain, with its position."""
    for seed, prompt in enumerate(PROMPTS):
        rig.check(prompt, rig.generate(prompt, count, sampling_seed=seed), count)
    rig.check_clean()
    firsts = {seed: chain for seed, *chain in reversed(worker.drafts)}
    assert len(firsts) == len(PROMPTS)
    return sorted(firsts.values())


def right_first_drafts(models, algorithm):
    known = [prompt + models.reference.greedy(prompt, 1) for prompt in PROMPTS]
    return sorted([len(tokens), expected_drafts(models, algorithm, tokens, 3)] for tokens in known)


@pytest.mark.parametrize("algorithm", ["EAGLE3", pytest.param("STANDALONE", marks=slow)])
def test_a_colocated_workers_first_drafts(rig, models, algorithm):
    (worker,) = rig.start("null", flags=(*flags(algorithm, models.paths[algorithm]), *ALWAYS))
    assert first_drafts(rig, worker, 12) == right_first_drafts(models, algorithm)

    def reported():
        counters = rig.about(worker)["counters"]
        return counters["tokens_generated"] == 12 * len(PROMPTS) and counters

    counters = wait_for(reported)
    accepted, info = counters["draft_tokens_accepted"], rig.call("/server_info")[1]
    length = 1 + accepted / counters["draft_rounds"]
    assert info["internal_states"][0]["avg_spec_accept_length"] == length > 1
    with rig.open("/metrics") as response:
        lines = response.read().decode().splitlines()
    name = "pdserve_worker_draft_tokens_accepted_total"
    assert [float(line.split()[-1]) for line in lines if line.startswith(name)] == [accepted]


@pytest.mark.parametrize(
    ("algorithm", "transport", "sizes"),
    [
        ("EAGLE3", "tcp", (1, 1)),
        ("STANDALONE", "local", (1, 1)),
        pytest.param("EAGLE3", "mooncake", (1, 1), marks=slow),
        pytest.param("EAGLE3", "nixl", (1, 1), marks=slow),
        pytest.param("EAGLE3", "local", (1, 2), marks=slow),
        pytest.param("STANDALONE", "tcp", (2, 1), marks=slow),
    ],
)
def test_the_first_drafts_on_decode_are_those_of_a_colocated_worker(rig, models, algorithm, transport, sizes):
    if not is_installed(transport):
        pytest.skip(f"{transport} is not installed")
    both = (
        *flags(algorithm, models.paths[algorithm]),
        *ALWAYS,
        "--disaggregation-transfer-backend",
        transport,
    )
    rig.add_router()
    wait_for(lambda: rig.call("/health")[0], 60)
    _, decode = (
        rig.worker(role, *both, "--tp", size) for role, size in zip(("prefill", "decode"), sizes, strict=True)
    )
    rig.heal()
    assert first_drafts(rig, decode) == right_first_drafts(models, algorithm)
    assert rig.count(decode, "prompt_tokens_computed") == 0


@slow
@pytest.mark.parametrize(
    ("algorithm", "how"), [("EAGLE3", "SIGTERM"), ("STANDALONE", "SIGTERM"), ("EAGLE3", "SIGKILL")]
)
def test_a_reply_moves_in_the_middle_and_its_drafts_stay_right(rig, models, algorithm, how):
    drafter, prompt = flags(algorithm, models.paths[algorithm]), prompt_of(1, 40)
    # Left to adapt, the small model falls behind before the move.
    _, old = rig.start("prefill", "decode", flags=(*drafter, *(ALWAYS if algorithm == "EAGLE3" else ())))
    old.pace(0.03)
    stream = rig.begin(prompt, 400).reach(20)
    old.pace(0.4)
    new = rig.worker("decode", *drafter, *ALWAYS)
    rig.heal()
    old.send_signal(getattr(signal, how))
    stream.finish()
    assert len(new.drafts) > 3
    for _, position, drafts in new.drafts[:6]:
        assert drafts == expected_drafts(models, algorithm, (prompt + stream.ids)[:position], len(drafts))
    assert how == "SIGKILL" or rig.count(new, "prompt_tokens_computed") == 0


@slow
def test_lookup_needs_nothing_from_prefill_and_another_drafter_is_refused(rig, models):
    rig.add_router()
    rig.worker("prefill")
    decode = rig.worker("decode", *flags("NGRAM", None), *ALWAYS)
    rig.heal()
    rig.ask(PROMPTS, 30)
    wait_for(lambda: rig.count(decode, "draft_tokens_accepted"))
    other = rig.worker("decode", *flags("EAGLE3", models.paths["EAGLE3"]))
    problem = wait_for(lambda: rig.about(other).get("problem"), 60)
    assert "draft model is" in problem and "none on" in problem and "EAGLE3 on layers 2, 3, 3" in problem


@slow
def test_smollm2_gives_the_same_tokens_split_and_colocated(algorithm, smol_reference, smol_drafters):
    prompt = [1, 4093, 198, *[504, 2365, 6354, 16438, 27003, 690, 260, 23790, 2767, 30] * 3]
    expected = smol_reference.greedy(prompt, 10)
    with Rig(SMOL, smol_reference, "--skip-tokenizer-init") as rig:
        both = (*flags(algorithm, smol_drafters[algorithm]), *ALWAYS)
        prefill, decode = rig.start("prefill", "decode", flags=both)
        assert rig.generate(prompt, 10) == expected and decode.drafts and not prefill.drafts
        decode.kill()  # the prefill worker then does both parts
        rig.seconds_until_passed_over(decode)
        assert rig.generate(prompt, 10) == expected and prefill.drafts


@pytest.fixture(scope="module")
def smol_drafters(smol_reference, tmp_path_factory):
    head = random_head(smol_reference.model, list(range(0, 8000, 2))).save(tmp_path_factory.mktemp("head"))
    small = make_model(tmp_path_factory.mktemp("small"), tokenizer=True)
    return {"NGRAM": None, "STANDALONE": small, "EAGLE3": head}
