"""More requests than there is room for."""

import contextlib
import resource
import socket
import statistics
import time
import urllib.error

import pytest

from tests.e2e.faults.hooks import LONG_STEP
from tests.e2e.faults.rig import prompts_of
from tests.support.cluster import generate_body, wait_for
from tests.support.models import random_prompt


def test_the_excess_gets_a_quick_429_and_what_can_never_fit_a_400(rig):
    flags = ("--max-total-tokens", 512, "--max-running-requests", 2)
    prefill, _ = rig.start("prefill", "decode", flags=flags, router_flags=("--max-queued-requests", 8))
    prefill.hold(LONG_STEP)
    prompts = prompts_of("queued", 8, 50)
    body = generate_body(prompts, 5) | {"stream": False}
    admitted = rig.submit(rig.call, "/generate", body)
    prefill.reach(LONG_STEP)
    waits = []
    for _ in range(21):
        began = time.monotonic()
        with pytest.raises(urllib.error.HTTPError) as refusal:
            rig.open("/generate", generate_body(prompts[0], 5))
        waits.append(time.monotonic() - began)
        with refusal.value as response:
            assert (response.code, response.headers["Retry-After"]) == (429, "1")
    assert statistics.median(waits) < 0.1
    assert rig.call("/generate", generate_body(random_prompt("never", 510), 3))[0] == 400
    prefill.release(LONG_STEP)
    for prompt, reply in zip(prompts, admitted.result(60)[1], strict=True):
        rig.check(prompt, reply["output_ids"], 5)
    rig.check_clean(512)


def test_a_worker_joins_a_router_that_has_more_clients_than_descriptors(rig):
    rig.router = router = rig.add_router("--request-read-timeout", 600)
    wait_for(lambda: rig.call("/health")[0], 60, lambda: rig.logs)
    resource.prlimit(router.pid, resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(socket.create_connection((rig.host, rig.port)))
        rig.worker("null")
        rig.heal()
        rig.ask(prompts_of("flooded", 2, 20), 5)
        assert router.open_files < 256
        wait_for(lambda: "replaced by a new one at the limit" in router.log)


@pytest.mark.slow
def test_requests_that_wait_longer_than_every_hand_off_time_out_all_finish(rig):
    flags = ("--max-running-requests", 4, "--grant-timeout", 1, "--transfer-timeout", 2)
    _, decode = rig.start("prefill", "decode", flags=flags)
    decode.pace(0.04)
    began = time.monotonic()
    rig.ask(prompts_of("outlast", 32, 60), 30)
    assert time.monotonic() - began > 2
    assert " leaves " not in rig.router.log
    rig.check_clean()


def test_a_short_prompt_does_not_wait_for_a_long_one_behind_it(rig):
    prefill, _ = rig.start("prefill", "decode")
    prefill.hold(LONG_STEP)
    short = rig.begin(random_prompt("short", 10), 3)
    prefill.reach(LONG_STEP)
    long = rig.begin(random_prompt("long", 2000), 2)
    wait_for(lambda: rig.about(prefill)["running"] == 2)
    prefill.pace(1)
    prefill.release(LONG_STEP)
    short.finish()
    assert not long.ids
    prefill.pace(0)
    long.finish()
