"""Features meet: seeded combinations of them, each against a plain co-located worker."""

from itertools import combinations, product
from random import Random

import pytest

from pdserve.transfer.catalog import is_installed
from tests.cluster.harness import generate_body, wait_for
from tests.faults.rig import Rig, prompts_of
from tests.models import Reference, make_model
from tests.speculation.heads import random_head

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
    random, unmet = Random(seed), set(EVERY_MEETING)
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
DRAWN, IN_CI = list(draw(82)), 6


def test_ci_draws_every_value_and_has_model_drafters_meet_failover_and_the_host_cache():
    assert all({each[name] for each in DRAWN[:IN_CI]} == set(values) for name, values in FEATURES.items())
    met = set().union(*map(meetings, DRAWN[:IN_CI]))
    for drafter, other in product(("STANDALONE", "EAGLE3"), ("failover", "host")):
        assert {("drafter", drafter), (other, True)} in met


def ask(rig, prompt, has_grammar):
    """Each token's log-probability and id."""
    body = generate_body(prompt, REPLY, **{"regex": "([a-z]{1,6} ){400}"} if has_grammar else {})
    status, reply = rig.call("/generate", body | {"return_logprob": True})
    assert status == 200, reply
    return [entry[:2] for entry in reply["meta_info"]["output_token_logprobs"]]


def assert_same(reply, expected):
    assert len(reply) == REPLY
    for (score, token), (right_score, right_token) in zip(reply, expected, strict=True):
        assert score == pytest.approx(right_score, abs=NEAR_TIE)
        if token != right_token:
            assert abs(score - right_score) < NEAR_TIE / 5
            return


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("combinations")
    folder = make_model(root / "model", tokenizer=True, num_hidden_layers=4)
    head = random_head(Reference(folder).model, list(range(0, 49152, 16))).save(root / "head")
    return folder, {"NGRAM": None, "STANDALONE": folder, "EAGLE3": head}


@pytest.fixture(scope="module")
def expected(model):
    replies = {}
    for kv in FEATURES["kv"]:
        with Rig(model[0], None, "--kv-cache-dtype", kv) as rig:
            rig.start("null", flags=["--disable-radix-cache"])
            for grammar in FEATURES["grammar"]:
                replies[kv, grammar] = [ask(rig, prompt, grammar) for prompt in PROMPTS]
    return replies


@pytest.mark.parametrize(
    "drawn", [case(each, pytest.mark.slow if n < IN_CI else pytest.mark.soak) for n, each in enumerate(DRAWN)]
)
def test_a_combination_gives_the_reply_of_a_plain_worker(drawn, model, expected):
    if not is_installed(drawn["transport"]):
        pytest.skip(f"{drawn['transport']} is not installed")
    (folder, drafters), right = model, expected[drawn["kv"], drawn["grammar"]]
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
            assert_same(ask(rig, PROMPTS[index], drawn["grammar"]), right[index])
        assert rig.count(decode, "kv_bytes_received")
        assert bool(rig.about(prefill)["counters"]["host_pages_loaded"]) == drawn["host"]
        if drafter in ("STANDALONE", "EAGLE3") and not drawn["grammar"]:
            assert rig.about(decode)["counters"]["draft_rounds"]
        if drawn["failover"]:
            before = rig.about(decode)["counters"]["tokens_generated"]
            decode.pace(0.5)
            reply = rig.submit(ask, rig, PROMPTS[1], drawn["grammar"])
            wait_for(lambda: rig.about(decode)["counters"]["tokens_generated"] > before)
            decode.kill()
            assert_same(reply.result(60), right[1])
            assert rig.count(prefill, "tokens_generated") > 5
        rig.check_clean()
