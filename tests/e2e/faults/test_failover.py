"""Workers and routers that die, freeze or get stuck."""

import json
import time
from http.client import HTTPException
from urllib.error import HTTPError

import openai
import pytest

from tests.api.test_clusters import OPTIONS, SCHEMA, approximately, client_of, complete
from tests.e2e.faults.hooks import LONG_STEP, POISON, STUCK_STEP, WRITE_POINTS
from tests.e2e.faults.rig import prompts_of
from tests.support.cluster import Cluster, free_port, generate_body, wait_for
from tests.support.models import Reference, make_model, random_prompt

slow = pytest.mark.slow
PROMPT = random_prompt("failover", 150)


def completion(rig, **options):
    """The official client's stream, as it comes."""
    usual = {"prompt": PROMPT, "max_tokens": 60, "temperature": 0, "ignore_eos": True} | options
    with client_of(rig) as client:
        model = client.models.list().data[0].id
        for chunk in client.completions.create(model=model, prompt="", stream=True, extra_body=usual):
            yield from (choice.text for choice in chunk.choices)


def test_a_stream_survives_each_worker_in_turn_and_a_kill_is_noticed_within_a_second(rig):
    prefill, *decodes = rig.start("prefill", "decode", "decode")
    for worker in (prefill, *decodes):
        worker.pace(0.02)
    stream = rig.begin(PROMPT, 400)
    for _ in range(2):
        stream.reach(len(stream.ids) + 10)
        victim = wait_for(lambda: next((d for d in decodes if rig.about(d).get("running")), None))
        victim.kill()
        assert rig.seconds_until_passed_over(victim) < 1
    stream.reach(len(stream.ids) + 10)  # the prefill worker decodes
    decode = rig.worker("decode")
    rig.heal()
    prefill.kill()
    stream.finish()
    assert rig.count(decode, "prompt_tokens_computed") >= len(PROMPT)  # and the reverse
    rig.check_clean()


@slow
def test_each_worker_is_killed_at_each_stage_under_the_official_client(text_rig):
    rig = text_rig
    flags = ("--disaggregation-transfer-backend", "tcp")
    workers = dict(zip("PD", rig.start("prefill", "decode", flags=flags), strict=True))
    stages = [("P", LONG_STEP), *(("P", point) for point in WRITE_POINTS), ("D", LONG_STEP)]
    for number, (victim, (holder, point)) in enumerate((v, stage) for v in "PD" for stage in stages):
        prompt = random_prompt(f"stage {number}", 150)
        workers[holder].hold(point)
        reply = rig.submit(lambda p=prompt: "".join(completion(rig, prompt=p, max_tokens=20)))
        workers[holder].reach(point)
        workers[victim].kill()
        workers[holder].release(point)
        text = reply.result(60)
        workers[victim] = rig.restart(workers[victim])
        rig.heal()
        status, right = rig.call("/generate", generate_body(prompt, 20))
        rig.check(prompt, right["output_ids"], 20)
        assert (status, text) == (200, right["text"]), (victim, holder, point)
    rig.check_clean()


@slow
def test_with_no_retry_left_the_official_client_raises(text_rig):
    rig = text_rig
    _, decode = rig.start("prefill", "decode", router_flags=("--max-retries", 0))
    decode.pace(0.02)
    with pytest.raises(openai.APIError, match="failed on 1 attempts"):
        for number, _ in enumerate(completion(rig, max_tokens=3000)):
            if number == 5:
                decode.kill()
    rig.check_clean()


@slow
def test_decode_is_killed_inside_a_seeded_json_reply_with_penalties(text_rig):
    rig = text_rig
    _, decode = rig.start("prefill", "decode")
    options = {"json_schema": SCHEMA, "temperature": 0.9, "seed": 3, "frequency_penalty": 0.5}
    options |= {"max_tokens": 200, "ignore_eos": False}
    undisturbed = "".join(completion(rig, **options))
    decode.pace(0.2)
    pieces = []
    for piece in completion(rig, **options):
        pieces.append(piece)
        if len(pieces) == 4:
            decode.kill()
    assert "".join(pieces) == undisturbed
    assert set(json.loads(undisturbed)) == {"name", "size"}
    wait_for(lambda: " leaves decode-" in rig.router.log)


@slow
def test_each_option_gives_the_same_reply_when_decode_is_killed_under_all_of_them(text_rig):
    rig = text_rig
    _, decode = rig.start("prefill", "decode")
    names = ("n", "prompts", "frequency", "presence", "repetition", "min_tokens", "regex")
    cases = [OPTIONS[name] | {"logprobs": 2} for name in names] + [OPTIONS["logprobs"]]

    def ask_all(client):
        return [rig.submit(lambda case=case: complete(client, stream=True, **case)) for case in cases]

    with client_of(rig) as client:
        undisturbed = [reply.result(120) for reply in ask_all(client)]
        samples = sum(map(len, undisturbed))
        rig.wait_clean()
        before = rig.count(decode, "tokens_generated")
        decode.pace(1)
        replies = ask_all(client)
        wait_for(lambda: rig.about(decode)["running"] == samples)
        wait_for(lambda: rig.about(decode)["counters"]["tokens_generated"] - before >= 4 * samples)
        decode.kill()
        for case, reply, expected in zip(cases, replies, undisturbed, strict=True):
            assert reply.result(120) == approximately(expected), case
    wait_for(lambda: rig.router.log.count(" leaves decode-") == samples)
    rig.check_clean()


def test_a_frozen_worker_is_passed_over_within_five_seconds_and_serves_again_unaided(rig):
    _, decode = rig.start("prefill", "decode")
    decode.pace(0.02)
    stream = rig.begin(PROMPT, 200).reach(10)
    decode.freeze()
    assert rig.seconds_until_passed_over(decode) < 5
    decode.pace(0)
    decode.wake()
    stream.finish()
    rig.heal()
    before = rig.count(decode, "tokens_generated")
    rig.ask(prompts_of("woken", 4, 100), 11)
    assert rig.count(decode, "tokens_generated") - before == 40
    rig.check_clean()


@slow
def test_a_stuck_step_loses_its_requests_and_then_its_process(rig):
    _, decode = rig.start("prefill", "decode", flags=("--watchdog-timeout", 8))
    decode.pace(0.02)
    stream = rig.begin(PROMPT, 200).reach(10)
    decode.hold(STUCK_STEP)
    decode.reach(STUCK_STEP)
    assert rig.seconds_until_passed_over(decode) < 5
    assert "stopped making progress" in rig.about(decode)["problem"]
    stream.finish()
    assert decode.wait() == 1
    assert "--watchdog-timeout" in decode.log


@slow
def test_a_long_step_is_not_taken_for_death(rig):
    prefill, decode = rig.start("prefill", "decode", router_flags=("--max-retries", 0))
    prefill.hold(LONG_STEP)
    stream = rig.begin(PROMPT, 20)
    prefill.reach(LONG_STEP)
    time.sleep(11)  # longer than every time-out but the watchdog's
    prefill.release(LONG_STEP)
    stream.finish()
    assert "unresponsive" not in rig.router.log
    assert rig.count(decode, "tokens_generated") == 19


def test_a_poisonous_request_kills_no_more_workers_than_the_cap_allows(rig):
    workers = rig.start(*["null"] * 5, router_flags=("--max-retries", 1))
    eight = [[5 + number, POISON, 6] for number in range(8)]
    for prompts, survivors in ((eight, 3), (eight[0], 1)):
        status, reply = rig.call("/generate", generate_body(prompts, 10))
        assert status == 502
        assert "failed on 2 attempts" in reply["error"]["message"]
        wait_for(lambda left=survivors: [worker.poll() for worker in workers].count(None) == left)
        rig.ask([PROMPT], 10)
    wait_for(lambda: "reason=The request failed on 2 attempts" in rig.router.log)


def test_a_reply_never_goes_on_with_other_weights_and_a_refused_worker_is_not_ready(rig, tmp_path):
    probes = Cluster(port=free_port())

    def probe(path):
        try:
            with probes.open(path) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    (old,) = rig.start("null")
    other = make_model(tmp_path, seed=1)
    new = rig.worker("null", "--model-path", other, "--metrics-port", probes.port)
    wait_for(lambda: "a router refuses this worker" in new.log, 60, lambda: new.log)
    status, reason = probe("/health")
    assert (status, probe("/live")[0]) == (503, 200)
    assert rig.about(new)["problem"] in reason
    old.pace(0.02)
    stream = rig.begin(PROMPT, 3000).reach(5)
    old.kill()
    with pytest.raises(AssertionError, match=r"serve another model \(weights is"):
        stream.finish()
    rig.check(PROMPT, stream.ids, len(stream.ids))
    rig.heal()
    assert rig.generate_all([PROMPT], 5) == [Reference(other).greedy(PROMPT, 5)]
    wait_for(lambda: probe("/health")[0] == 200)


def test_with_no_worker_left_a_request_waits_for_one_and_then_fails(rig):
    (worker,) = rig.start("null", router_flags=("--failover-timeout", 1))
    worker.pace(0.02)
    stream = rig.begin(PROMPT, 3000).reach(5)
    worker.kill()
    with pytest.raises(AssertionError, match="No worker is left"):
        stream.finish()
    assert rig.call("/generate", generate_body(PROMPT, 5))[0] == 503


@slow
def test_a_dead_routers_requests_are_cancelled_and_its_successor_finds_the_workers(rig):
    workers = rig.start("prefill", "decode")
    workers[1].pace(0.05)
    stream = rig.begin(PROMPT, 3000).reach(5)
    rig.router.kill()
    with pytest.raises((AssertionError, HTTPException, ConnectionError)):
        stream.finish()
    rig.restart(rig.router)
    rig.heal()
    rig.wait_clean(15)  # the reply would have taken 150 s
    workers[1].pace(0)
    rig.ask([PROMPT], 20)
    assert {worker["pid"] for worker in rig.workers()} == {worker.pid for worker in workers}


@slow
def test_a_frozen_router_wakes_and_finishes_its_streams(rig):
    _, decode = rig.start("prefill", "decode")
    decode.pace(0.1)
    stream = rig.begin(PROMPT, 300).reach(5)
    rig.router.freeze()
    time.sleep(7)
    decode.pace(0)
    rig.router.wake()
    stream.finish()
    assert "unresponsive" not in rig.router.log
    rig.check_clean()


@slow
@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_each_worker_restarts_on_its_ports(rig, transport):
    rig.router = rig.add_router()
    flags = ("--disaggregation-transfer-backend", transport, "--disaggregation-bootstrap-port")
    workers = [
        rig.worker(mode, *flags, free_port(), "--transfer-port", free_port())
        for mode in ("prefill", "decode")
    ]
    for index in (0, 1):
        rig.heal()
        rig.ask(prompts_of(f"before {index}", 2, 100), 5)
        workers[index].kill()
        workers[index] = rig.restart(workers[index])
        rig.heal()
        before = rig.count(workers[1], "kv_bytes_received")
        rig.ask(prompts_of(f"after {index}", 2, 100), 5)
        assert rig.count(workers[1], "kv_bytes_received") > before
    assert [process.poll() for process in (rig.router, *workers)] == [None] * 3
    rig.check_clean()
