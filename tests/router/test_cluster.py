"""Routing by cache, the host tier and changes of role, on real workers. Every reply is checked."""

import json
import re
import time

import pytest

from tests.e2e.faults.rig import prompts_of
from tests.support.cluster import wait_for
from tests.support.models import random_prompt

NO_RETRIES = ("--max-retries", 0)
SLOS = ("--slo-ttft-ms", 20000, "--slo-itl-ms", 2000)


def metric(rig, series):
    with rig.open("/metrics") as response:
        return float(re.search(rf"^pdserve_{re.escape(series)} (\S+)", response.read().decode(), re.M)[1])


def computed(rig):
    time.sleep(0.6)
    return rig.counter(None, "prompt_tokens_computed")


def chat(rig, name, turns=8):
    prompt = []
    for turn in range(turns):
        prompt = prompt + random_prompt(f"{name} {turn}", 48)
        reply = rig.generate(prompt, 8)
        rig.check(prompt, reply, 8)
        prompt += [token or 1 for token in reply]  # the rig's workers crash on a 0


@pytest.mark.slow
def test_chat_computes_at_most_half_the_prompt_tokens_that_random_routing_does(rig):
    rig.start(*["null"] * 6, router_flags=("--policy", "random", "--disable-peer-fetch"))
    spent = {}
    for policy in ("random", "cache_aware"):
        before = computed(rig)
        for conversation in [rig.submit(chat, rig, f"{policy} {number}") for number in range(12)]:
            conversation.result()
        spent[policy] = computed(rig) - before
        if policy == "random":
            assert metric(rig, 'placements_total{reason="random"}') == 96
            rig.router.kill()
            rig.router = rig.add_router()
            rig.heal()
    print(spent)
    assert 2 * spent["cache_aware"] <= spent["random"]
    wait_for(lambda: "placed_by=cached_prefix" in rig.router.log)


@pytest.mark.parametrize(
    "modes, flags",
    [(["prefill", "decode"], ()), pytest.param(["null"], ("--tp-size", 2), marks=pytest.mark.slow)],
)
def test_evicted_prompts_come_back_from_the_host(rig, modes, flags):
    small = ("--max-total-tokens", 512, "--enable-hierarchical-cache", "--hicache-ratio", 8)
    source = rig.start(*modes, flags=small + flags)[0]
    source.pace(0.01)  # the tiny model would compute a page about as fast as it is copied
    prompts = prompts_of("host", 4, 400)
    for prompt in prompts:
        rig.ask([prompt], 4)
    rig.wait_clean()
    before = computed(rig)
    rig.ask(prompts[:3], 4)
    assert computed(rig) - before == 3 * 16  # a prompt's last page gives its first token
    assert rig.about(source)["counters"]["host_pages_loaded"] >= 3 * 20
    assert rig.call("/flush_cache", {})[0] == 200
    wait_for(lambda: rig.about(source)["host_pages"]["cached"] == 0)
    rig.check_clean(512)


@pytest.mark.slow
def test_roles_are_swapped_by_hand_under_load(rig, tmp_path):
    first, second = rig.start("prefill", "decode", router_flags=NO_RETRIES)
    with rig.load(4, prompts_of("swap", 8, 100, 150), 30) as served:
        for worker, role in ((first, "decode"), (second, "prefill")):
            target = served() + 8
            wait_for(lambda target=target: served() > target)
            command = rig.run(
                "role", rig.about(worker)["id"], role, "--url", rig.url, "--json", tmp_path / "role"
            )
            assert command.wait() == 0 and f"is a {role} worker, and stays one" in command.log
            assert json.loads((tmp_path / "role").read_text())["role"] == role
        wait_for(lambda: rig.about(second)["counters"]["kv_bytes_sent"])
    assert metric(rig, 'role_changes_total{reason="by_hand"}') == 2
    rig.check_clean()
    status, refusal = rig.call("/workers/nobody/role/decode", {})
    assert status == 404 and rig.about(first)["id"] in refusal["error"]["message"]
    assert rig.call(f"/workers/{rig.about(first)['id']}/role/boss", {})[0] == 400


@pytest.mark.slow
def test_one_of_two_router_processes_grows_the_decode_pool_but_leaves_a_pinned_worker(rig):
    flags = (*NO_RETRIES, *SLOS, "--router-processes", 2)
    pinned, free, decode = rig.start(
        "prefill", "prefill", "decode", flags=("--max-running-requests", 4), router_flags=flags
    )
    assert rig.run("role", rig.about(pinned)["id"], "prefill", "--url", rig.url).wait() == 0
    for worker in (pinned, free, decode):
        worker.pace(0.02)
    with rig.load(12, prompts_of("grow", 12, 40, 600), 60) as served:
        wait_for(lambda: rig.about(free)["role"] == "decode", 60)
        target = served() + 24
        wait_for(lambda: served() > target, 60)
    assert rig.about(pinned)["role"] == "prefill"
    assert metric(rig, 'role_changes_total{reason="decode_full"}') == 1
    assert metric(rig, 'placements_total{reason="short_prompt"}')
    rig.check_clean()
