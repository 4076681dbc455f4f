"""Features meet: seeded combinations of them, each against a plain co-located worker."""

import re
from contextlib import ExitStack
from itertools import combinations, product
from random import Random

import pytest

from pdserve.transfer.catalog import is_installed
from tests.e2e.faults.rig import Rig, prompts_of
from tests.engine.speculation.heads import random_head
from tests.support.cluster import generate_body, wait_for
from tests.support.models import TINY_TOKENS, Reference, make_model

FEATURES = {
    "transport": ["tcp", "local", "mooncake", "nixl"],
    "sizes": [(1, 1), (1, 2), (2, 1)],
    "drafter": [None, "NGRAM", "STANDALONE", "EAGLE3"],
    "grammar": [False, True],
    "kv": ["auto", "fp8_e4m3"],
    "host": [False, True],
    "failover": [False, True],
    "adaptive": [False, True],
}
# Every value appears here, and both drafters with a model meet failover and the host cache. `make test-soak`
# adds combinations until every pair of values has met.
IN_CI = [
    dict(zip(FEATURES, values, strict=True))
    for values in [
        ("mooncake", (2, 1), "EAGLE3", False, "fp8_e4m3", True, True, True),
        ("nixl", (1, 2), None, True, "fp8_e4m3", True, True, True),
        ("local", (1, 1), "NGRAM", False, "fp8_e4m3", False, False, True),
        ("mooncake", (1, 2), "STANDALONE", False, "fp8_e4m3", True, True, False),
        ("local", (2, 1), "EAGLE3", True, "auto", False, True, False),
        ("tcp", (1, 2), "NGRAM", False, "auto", True, True, True),
    ]
]
PROMPTS, REPLY = prompts_of("meet", 3, 210, 197, 224), 40
POOL = 384  # one request fits, so each evicts the last
NEAR_TIE = 0.05  # fp8 can round the last bit of a sum up to a whole step


def meetings(drawn):
    """The pairs of values that meet. Under a grammar nothing is drafted, so a drafter meets only that."""
    pairs = {frozenset(pair) for pair in combinations(drawn.items(), 2)}
    if drawn["grammar"]:
        pairs = {pair for pair in pairs if "drafter" not in dict(pair) or "grammar" in dict(pair)}
    return pairs


def draw(seed):
    """Until every pair has met, the best of a few random combinations. Features that are on count most."""
    random, unmet = Random(seed), EVERY_MEETING.difference(*map(meetings, IN_CI))
    while unmet:
        candidates = ({name: random.choice(values) for name, values in FEATURES.items()} for _ in range(50))
        drawn = max(candidates, key=lambda each: sum(map(worth, meetings(each) & unmet)))
        unmet -= meetings(drawn)
        yield drawn


def worth(pair):
    return 3 ** sum(value != FEATURES[name][0] for name, value in pair)


def case(drawn, mark):
    words = (name if value is True else str(value) for name, value in drawn.items() if value)
    return pytest.param(drawn, marks=mark, id="-".join(words).replace(" ", ""))


EVERY_MEETING = {
    frozenset(zip(names, values, strict=True))
    for names in combinations(FEATURES, 2)
    for values in product(*(FEATURES[name] for name in names))
}
CASES = [case(each, pytest.mark.slow) for each in IN_CI] + [case(each, pytest.mark.soak) for each in draw(82)]


def ask(rig, prompt, has_grammar):
    """The reply's text, and each token's log-probability and id."""
    body = generate_body(prompt, REPLY, **{"regex": "([a-z]{1,6} ){400}"} if has_grammar else {})
    status, reply = rig.call("/generate", body | {"return_logprob": True})
    assert status == 200, reply
    return reply["text"], [entry[:2] for entry in reply["meta_info"]["output_token_logprobs"]]


def assert_same(answer, plain, prompt, has_grammar):
    """Two right replies may part at a near-tie, so the plain worker also scores the whole of this one."""
    (text, reply), (_, expected) = answer, ask(plain, prompt, has_grammar)
    assert len(reply) == REPLY
    for (score, token), (right_score, right_token) in zip(reply, expected, strict=True):
        if token != right_token:
            assert abs(score - right_score) < NEAR_TIE / 5
            break
    scores, tokens = map(list, zip(*reply, strict=True))
    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
    scored = plain.call("/generate", generate_body(prompt + tokens, 1) | scoring)[1]["meta_info"]
    assert scores == pytest.approx(
        [each[0] for each in scored["input_token_logprobs"][-REPLY:]], abs=NEAR_TIE
    )
    if has_grammar:
        assert re.fullmatch("([a-z]{1,6} )+[a-z]{0,6}", text)
    else:
        best = [top[0][0] for top in scored["input_top_logprobs"][-REPLY:]]
        assert scores == pytest.approx(best, abs=NEAR_TIE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("combinations")
    folder = make_model(root / "model", tokenizer=True, vocab_size=TINY_TOKENS, num_hidden_layers=4)
    head = random_head(Reference(folder).model, list(range(0, TINY_TOKENS, 2))).save(root / "head")
    return folder, {"NGRAM": None, "STANDALONE": folder, "EAGLE3": head}


@pytest.fixture(scope="module")
def plain_workers(model):
    with ExitStack() as stack:
        rigs = {kv: stack.enter_context(Rig(model[0], None, "--kv-cache-dtype", kv)) for kv in FEATURES["kv"]}
        for rig in rigs.values():
            rig.start("null", flags=["--disable-radix-cache"])
        yield rigs


@pytest.mark.parametrize("drawn", CASES)
def test_a_combination_gives_the_reply_of_a_plain_worker(drawn, model, plain_workers):
    if not is_installed(drawn["transport"]):
        pytest.skip(f"{drawn['transport']} is not installed")
    (folder, drafters), plain, has_grammar = model, plain_workers[drawn["kv"]], drawn["grammar"]
    flags = ["--disaggregation-transfer-backend", drawn["transport"], "--kv-cache-dtype", drawn["kv"]]
    flags += ["--max-total-tokens", POOL]
    if drafter := drawn["drafter"]:
        flags += ["--speculative-algorithm", drafter, "--disable-adaptive-speculation"]
        flags += ["--speculative-draft-model-path", drafters[drafter]] if drafters[drafter] else []
    if drawn["host"]:
        flags += ["--enable-hierarchical-cache", "--hicache-ratio", 8]
    slos = ["--slo-ttft-ms", 30000, "--slo-itl-ms", 1000, "--adaptive-without", "short,slack,roles"]
    with Rig(folder, None, *flags) as rig:
        rig.add_router(*slos * drawn["adaptive"])
        wait_for(lambda: rig.call("/health")[0], 60)
        prefill, decode = (
            rig.worker(role, "--tp-size", size)
            for role, size in zip(("prefill", "decode"), drawn["sizes"], strict=True)
        )
        rig.heal()
        prefill.pace(0.01)  # or a page is computed about as fast as it is copied
        for index in (0, 1, 2, 0):
            assert_same(ask(rig, PROMPTS[index], has_grammar), plain, PROMPTS[index], has_grammar)
        assert rig.count(decode, "kv_bytes_received")
        assert bool(rig.about(prefill)["counters"]["host_pages_loaded"]) == drawn["host"]
        if drafter in ("STANDALONE", "EAGLE3") and not has_grammar:
            assert rig.about(decode)["counters"]["draft_rounds"]
        if drawn["failover"]:
            before = rig.about(decode)["counters"]["tokens_generated"]
            decode.pace(0.5)
            reply = rig.submit(ask, rig, PROMPTS[1], has_grammar)
            wait_for(lambda: rig.about(decode)["counters"]["tokens_generated"] > before)
            decode.kill()
            assert_same(reply.result(60), plain, PROMPTS[1], has_grammar)
            assert rig.count(prefill, "tokens_generated") > 5
        rig.check_clean()
