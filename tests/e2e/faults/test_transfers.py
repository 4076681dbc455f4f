"""Pages under transfers that are held, late or cut short, and clients that leave."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.faults.hooks import MID_WRITE, PAGES
from tests.e2e.faults.rig import Rig, prompts_of
from tests.support.cluster import generate_body, wait_for
from tests.support.models import random_prompt

slow = pytest.mark.slow


def over(transport, timeout=10):
    return "--disaggregation-transfer-backend", transport, "--transfer-timeout", timeout


def send(rig, prompt, count, stream=True):
    """A request on a socket of its own, which the caller drops."""
    body = json.dumps(generate_body(prompt, count) | {"stream": stream}).encode()
    client = socket.create_connection((rig.host, rig.port))
    client.sendall(b"POST /generate HTTP/1.1\r\nHost: t\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    return client


@pytest.mark.parametrize("transport", ["one-sided", *(pytest.param(t, marks=slow) for t in ("tcp", "local"))])
def test_a_frozen_sender_wakes_after_its_pages_were_wanted_for_another_prompt(rig, transport):
    one_sided = transport == "one-sided"
    flags = (*over("tcp" if one_sided else transport, 2), "--max-total-tokens", 256)
    flags += ("--chunked-prefill-size", 256)
    prefill, decode = rig.start("prefill", "decode", flags=flags, one_sided=one_sided)
    prefill.hold(MID_WRITE)
    with send(rig, random_prompt("first", 200), 40):
        prefill.reach(MID_WRITE)
        prefill.freeze()
    other = rig.restart(prefill)
    wait_for(lambda: not rig.about(prefill) and rig.about(other).get("state") == "ready")
    assert rig.about(decode)["pages"]["quarantined"] == 13 * one_sided
    decode.pace(0.05)
    second = random_prompt("second", 200)
    stream = rig.begin(second, 40)
    if not one_sided:
        stream.reach(5)
    prefill.release(MID_WRITE)
    prefill.wake()
    stream.finish()
    decode.pace(0)
    rig.heal()
    rig.ask([second] * 2, 40)  # from the caches
    rig.check_clean(256)


@slow
def test_quarantine_ends_when_the_sender_is_killed(rig):
    prefill, decode = rig.start("prefill", "decode", flags=over("tcp"), one_sided=True)
    prefill.hold(MID_WRITE)
    with send(rig, random_prompt("first", 200), 40):
        prefill.reach(MID_WRITE)
    wait_for(lambda: rig.about(decode)["pages"]["quarantined"] == 13)
    prefill.kill()
    rig.check_clean()


@slow
@pytest.mark.parametrize("transport", ["tcp", "local"])
def test_a_receiver_is_frozen_past_the_senders_deadline_while_its_pages_are_reused(rig, transport):
    flags = (*over(transport, 1), "--max-total-tokens", 256, "--chunked-prefill-size", 256)
    prefill, decode = rig.start("prefill", "decode", flags=flags)
    prefill.hold(MID_WRITE)
    prompt = random_prompt("first", 200)
    stream = rig.begin(prompt, 40)
    prefill.reach(MID_WRITE)
    decode.freeze()
    prefill.release(MID_WRITE)
    wait_for(lambda: "stays here" in prefill.log)
    rig.ask(prompts_of("others", 3, 200), 5)
    decode.wake()
    stream.finish()
    rig.heal()
    rig.ask([prompt], 40)
    rig.check_clean(256)


@slow
def test_hundreds_of_long_prompts_while_decode_is_frozen_and_woken(rig):
    _, decode = rig.start("prefill", "decode", flags=(*over("tcp", 1), "--max-total-tokens", 4096))
    with rig.load(8, prompts_of("long", 100, 300, 320, 333), 4) as served:
        for turn in range(1000):
            decode.freeze()
            time.sleep((0.02, 0.3, 0.05, 1.3)[turn % 4])
            decode.wake()
            before = served()
            if wait_for(lambda before=before: served() >= before + 15) and before >= 200:
                break
    rig.check_clean()


def test_concurrent_prompts_each_get_their_own_pages(rig):
    prefill, decode = rig.start("prefill", "decode")
    tail = random_prompt("tail", 20)
    rig.ask([[first, *tail] for first in range(100, 228)], 3)
    rig.ask(prompts_of("five chunks", 8, 5 * 64), 3)
    page_bytes = 2 * 2 * 2 * 16 * 16 * 4
    assert rig.count(prefill, "kv_bytes_sent") == (128 * 2 + 8 * 20) * page_bytes
    assert rig.count(decode, "kv_bytes_received") == (128 * 2 + 8 * 20) * page_bytes
    rig.check_clean()


def assert_pages_arrive(rig, flags, ask):
    """Returns the number of writes in each hand-off."""
    prefill, decode = rig.start("prefill", "decode", flags=flags)
    for worker in (prefill, decode):
        worker.hold(PAGES)
    ask()
    sent, received = ({key: sums for key, _, sums in w.lines(PAGES)} for w in (prefill, decode))
    assert sent == received
    rig.check_clean()
    return [writes for _, writes, _ in prefill.lines(PAGES)]


def test_a_long_chunk_leaves_while_its_step_runs(rig):
    def ask():
        rig.processes[1].pace(0.5)  # time for the grant
        for length in (1100, 1210):
            rig.ask([random_prompt(length, length)], 3)

    assert assert_pages_arrive(rig, (*over("tcp"), "--chunked-prefill-size", 1200), ask) == [
        2,
        3,
    ]  # two layers


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["local", "tcp"])
def test_five_chunk_prompts_under_load_on_a_gpu(transport):
    """Steps of tens of milliseconds, so that a page which left before its step had ended would differ."""
    sizes = ("--page-size", 64, "--chunked-prefill-size", 2048, "--max-total-tokens", 44000)
    flags = (*over(transport), *sizes, "--device", "cuda", "--max-running-requests", 4)
    with Rig("0.6b", None) as rig:
        prompts = prompts_of("five chunks", 16, 5 * 2048)
        writes = assert_pages_arrive(rig, flags, lambda: rig.generate_all(prompts, 32))
    assert len(writes) == 16 and max(writes) >= (8 if transport == "tcp" else 5)


@slow
@pytest.mark.parametrize("one_sided", [False, True])
def test_five_hundred_clients_leave_at_every_moment(rig, one_sided):
    rig.start("prefill", "decode", flags=(*over("tcp"), "--max-total-tokens", 1024), one_sided=one_sided)
    rig.ask(prompts_of("warm", 8, 100), 2)
    began = time.monotonic()
    rig.generate_all(prompts_of("timed", 8, 100), 1)
    first_token = time.monotonic() - began

    def leave(number):
        with send(rig, random_prompt(f"leaves {number}", 100), 100, stream=number % 3 > 0):
            time.sleep(2 * first_token * (number * 37 % 500) / 500)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(leave, range(500)))
    rig.wait_clean(10)
    assert rig.counter("decode", "kv_bytes_received") > 0
    rig.check_clean(1024)


@slow
def test_prefill_is_killed_twenty_times_with_transfers_open(rig):
    prefill, decode = rig.start("prefill", "decode", flags=("--max-total-tokens", 1024))
    usage = []
    for turn in range(20):
        prefill.hold(MID_WRITE)
        streams = [rig.begin(prompt, 8) for prompt in prompts_of(f"turn {turn}", 3, 200)]
        prefill.reach(MID_WRITE)
        prefill.kill()
        for stream in streams:
            stream.finish()
        prefill = rig.restart(prefill)
        rig.heal()
        usage.append((decode.megabytes, decode.open_files, rig.router.megabytes, rig.router.open_files))
    assert all(last - early < 20 for early, last in zip(usage[4], usage[-1], strict=True)), usage
    rig.check_clean(1024)


@pytest.mark.parametrize(
    "stage", ["mid-stream", *(pytest.param(s, marks=slow) for s in ("queued", "prefill", "not streamed"))]
)
def test_work_stops_within_a_second_of_the_client_leaving(rig, stage):
    workers = rig.start("prefill", "decode", flags=("--max-running-requests", 1))
    for worker in workers:
        worker.pace(0.1)

    def work():
        return [rig.counter(None, name) for name in ("prompt_tokens_computed", "tokens_generated")]

    in_prefill = stage in ("queued", "prefill")
    with send(rig, random_prompt("leaves", 3900 if in_prefill else 20), 190, stage != "not streamed"):
        wait_for(lambda: work()[0] if in_prefill else work()[1] > 3)
        if stage == "queued":
            with send(rig, random_prompt("queued", 20), 190):
                time.sleep(0.3)
            time.sleep(0.3)
    time.sleep(1)
    stopped = work()
    time.sleep(0.6)
    assert work() == stopped
    assert stopped[1] == 0 if in_prefill else stopped[1] < 190
    rig.check_clean()
