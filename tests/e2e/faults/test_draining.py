"""Workers and routers that are asked to stop. No retry is allowed, so any fault would fail a request."""

import signal

import pytest

from tests.e2e.faults.rig import prompts_of
from tests.support.cluster import wait_for

NO_RETRIES = ("--max-retries", 0)


@pytest.mark.parametrize("how", ["SIGTERM", pytest.param("route", marks=pytest.mark.slow)])
def test_a_drain_moves_running_requests_with_their_pages(rig, how):
    prefill, old = rig.start("prefill", "decode", router_flags=NO_RETRIES)
    old.pace(0.2)
    streams = [rig.begin(prompt, 300) for prompt in prompts_of("moves", 4, 100, 111)]
    new = rig.worker("decode")
    rig.heal()
    for stream in streams:
        stream.reach(3)
    assert rig.about(new)["running"] == 0
    if how == "SIGTERM":
        old.send_signal(signal.SIGTERM)
    else:
        assert rig.call(f"/workers/{rig.about(old)['id']}/drain", {})[0] == 200
    assert old.wait() == 0
    for stream in streams:
        stream.finish()
    assert rig.count(prefill, "prompt_tokens_computed") == 2 * (100 + 111)
    counters = rig.about(new)["counters"]
    assert counters["prompt_tokens_computed"] == 0
    assert counters["tokens_generated"] > 0
    assert " leaves " not in rig.router.log
    rig.check_clean()


@pytest.mark.slow
def test_the_last_worker_finishes_its_requests_before_it_exits(rig):
    (worker,) = rig.start("null", router_flags=NO_RETRIES)
    worker.pace(0.03)
    stream = rig.begin(prompts_of("last", 1, 50)[0], 100).reach(2)
    worker.send_signal(signal.SIGTERM)
    stream.finish()
    assert worker.wait() == 0


@pytest.mark.parametrize("each", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rolling_restart_under_load_fails_no_request(rig, each):
    workers = rig.start(*["prefill", "decode"] * each, router_flags=NO_RETRIES)
    with rig.load(6, prompts_of("rolling", 30, 40, 150), 30) as served:
        for worker in workers:
            before = served()
            wait_for(lambda before=before: served() > before + 3)
            worker.send_signal(signal.SIGTERM)
            assert worker.wait() == 0
            rig.restart(worker)
            rig.heal()
    assert " leaves " not in rig.router.log
    rig.check_clean()


def test_a_router_finishes_its_streams_on_sigterm(rig):
    (worker,) = rig.start("null")
    worker.pace(0.1)
    stream = rig.begin(prompts_of("router", 1, 50)[0], 300).reach(2)
    rig.router.send_signal(signal.SIGTERM)
    wait_for(lambda: rig.call("/health")[0] != 200)
    stream.reach(len(stream.ids) + 3)
    worker.pace(0)
    stream.finish()
    assert rig.router.wait() == 0
