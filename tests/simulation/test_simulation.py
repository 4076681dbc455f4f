"""The real scheduler, hand-off and dispatcher on a fake clock, network and model.

`python -m tests.simulation SEED` replays a failure with its log.
"""

import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
from msgspec.structs import replace

from pdserve.cache.group import CacheGroup
from pdserve.cache.host_tier import HostCopy, HostTier
from pdserve.cache.lookup import PrefixLookup
from pdserve.cache.manager import KVCache
from pdserve.cache.state import StateCache
from pdserve.common.messages import Import
from pdserve.decode.importer import Importer
from pdserve.engine.scheduling.adapter_places import AdapterPlaces
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.prefill.exporter import Exporter
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.dispatch.job_group import JobGroup
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.dispatch.states import STAGES
from pdserve.transfer.gate import Gate
from pdserve.worker.core import WorkerCore
from pdserve.worker.links import Links
from tests.simulation.running import run_world
from tests.simulation.seeds import each_share, run_until_covered
from tests.simulation.world import World

SEEDS, QUICK_SEEDS = range(500), range(500, 530)
MUST_HAPPEN = [
    *("stop", "length", "error", "failed", "given up", 400, 429, 503),
    *("cancel WAITING", "cancel RECEIVING", "cancel RUNNING"),
    *("kill", "exit", "unresponsive", "failover", "moved", "kept", "preemption", "late write"),
    *("role", "loaded", "paced", "cancel loading", "cancel withheld", "DEFERRED", "OVERDUE"),
    *("cached_prefix", "short_prompt", "decode_slack", "decode_full", "no_partner", "sibling"),
    *("accepted draft", "sent ahead", "missing nonce", "slow mask", "refused", "weights gone", "crashed"),
    *("state sent", "snapshot hit", "snapshot in a round", "shed"),
    *("write without a leader", "full pipeline"),
]
run = partial(run_world, World)


def find_seed(known, shows, first=0):
    """A seed for which `shows` is true. Any change in the order of events may spoil the known one."""
    if shows(known):
        return known
    seed = next((seed for seed in range(first, first + 2000) if shows(seed)), None)
    assert seed is not None, "no seed shows it"
    warnings.warn(f"seed {known} no longer shows this: replace it with {seed}", stacklevel=2)
    return seed


def fails_with(*messages):
    def shows(seed):
        try:
            World(seed).run()
        except AssertionError as error:
            return str(error).startswith(messages)
        return False

    return shows


def test_every_reply_is_right_and_every_page_comes_back():
    assert sum(run(seed).seen["length"] for seed in QUICK_SEEDS)  # each run checks itself


@each_share
def test_more_seeds_reach_every_fault_and_every_transition(monkeypatch, share):
    untaken = {(stage, event) for stage, events in STAGES.items() for event in events}
    advance = RoutedRequest.advance

    def watched(request, event):
        untaken.discard((request.stage, event))
        advance(request, event)

    monkeypatch.setattr(RoutedRequest, "advance", watched)
    run_until_covered(run, SEEDS, share, MUST_HAPPEN, lambda: not untaken)
    assert not untaken


def test_a_sender_stops_greeting_a_receiver_that_has_been_replaced():
    find_seed(155, lambda seed: any("has exited" in line and "stays here" in line for line in run(seed).log))


def test_a_seed_replays_in_another_process():
    seed = find_seed(0, lambda seed: run(seed).seen["failover"])
    replay = subprocess.check_output(
        [sys.executable, "-m", "tests.simulation", str(seed)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        text=True,
    )
    assert replay.splitlines() == run(seed).log


def test_a_partial_catch_up_taken_for_a_whole_one_is_noticed(monkeypatch):
    complete = DraftPlanner.complete

    def overrating(planner, result, cache):
        partial = planner._in_flight[0].still_behind
        partial |= {seq: range(seq.planned) for seq in partial}
        complete(planner, result, cache)

    monkeypatch.setattr(DraftPlanner, "complete", overrating)
    find_seed(21, fails_with("the drafter lacks some of its KV"))


def no_quarantine(monkeypatch):
    monkeypatch.setattr(KVCache, "quarantine", lambda cache, pages: [])


def silence_taken_for_exit(monkeypatch):
    tick = WorkerCore.tick

    def hasty_tick(core, now):
        for sender in core.importer.unconfirmed_senders:
            core.peer_exited(sender.id, now - 1.5)
        tick(core, now)

    monkeypatch.setattr(WorkerCore, "tick", hasty_tick)


def test_a_leaders_exit_taken_for_that_of_every_host_is_noticed(monkeypatch):
    peer_exited = WorkerCore.peer_exited

    def all_exited(core, peer_id, now):
        for sender in core.importer.unconfirmed_senders:
            core.importer.receiver.hosts_exited(peer_id, sender.hosts, now)
        peer_exited(core, peer_id, now)

    monkeypatch.setattr(WorkerCore, "peer_exited", all_exited)
    find_seed(763, fails_with("a rank wrote into a free page"))


def no_attempt_check_before_a_copy(monkeypatch):
    monkeypatch.setattr(Gate, "close", lambda gate, ticket: gate._permits[ticket].received_bytes)


def test_pages_freed_before_every_rank_has_closed_its_gate_are_noticed(monkeypatch):
    abandon = Importer.abandon

    def abandon_without_a_pin(importer, seq, now):
        with monkeypatch.context() as patch:
            patch.setattr(importer._cache, "pin", lambda pages: [])
            abandon(importer, seq, now)

    monkeypatch.setattr(Importer, "abandon", abandon_without_a_pin)
    find_seed(1714, fails_with("a rank wrote into a free page"))


def no_error_taken_for_proof(monkeypatch):
    monkeypatch.setattr(
        Links, "_written", lambda links, link, attempt, error, _: links._conclude(link, attempt, error)
    )


def no_attempt_check_in_the_router(monkeypatch):
    accept = Dispatcher._accept

    def accept_any(dispatcher, worker, output, now):
        if request := dispatcher.requests.get(output.request):
            for assignment in (request.source, request.target):
                if assignment and assignment.worker is worker:
                    output.attempt = assignment.attempt
        accept(dispatcher, worker, output, now)

    monkeypatch.setattr(Dispatcher, "_accept", accept_any)


def no_check_of_the_weights(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_check_fingerprint", lambda dispatcher, worker: None)


def no_pin_on_a_page_being_saved(monkeypatch):
    save, saved = HostTier.save, HostTier._saved

    def save_and_let_go(host, pages, keys):
        before = len(host._unsent)
        save(host, pages, keys)
        host._pool.release([page for _, page, _ in host._unsent[before:]])

    def take_back(host, saves, seconds):
        with monkeypatch.context() as patch:
            patch.setattr(host._pool, "release", list.clear)
            saved(host, saves, seconds)

    monkeypatch.setattr(HostTier, "save", save_and_let_go)
    monkeypatch.setattr(HostTier, "_saved", take_back)


def a_window_page_freed_one_token_early(monkeypatch):
    commit, needed = KVCache.commit, CacheGroup.needed

    def hasty_commit(cache, seq, computed):
        with monkeypatch.context() as patch:
            patch.setattr(CacheGroup, "needed", lambda group, tokens: needed(group, tokens + 1))
            commit(cache, seq, computed)

    monkeypatch.setattr(KVCache, "commit", hasty_commit)


def no_check_of_the_window_at_a_hit(monkeypatch):
    resumable = CacheGroup.resumable
    monkeypatch.setattr(
        CacheGroup, "resumable", lambda group, *given: given[1] if group.number else resumable(group, *given)
    )
    # A window page that is missing is then taken to be right as it is.
    monkeypatch.setattr(
        HostTier,
        "load",
        lambda host, keys, pages, done: host._loads.append(HostCopy(False, [], lambda _: done())),
    )
    monkeypatch.setattr(HostTier, "is_faster", lambda *_: False)


def a_page_given_back_before_it_is_cleared(monkeypatch):
    truncate = KVCache.truncate

    def truncate_anyway(cache, seq, tokens):
        with monkeypatch.context() as patch:
            patch.setattr(cache, "_states", None)
            truncate(cache, seq, tokens)

    monkeypatch.setattr(KVCache, "truncate", truncate_anyway)


def one_cache_for_all_scopes(monkeypatch):
    monkeypatch.setattr(PrefixLookup, "_seed", lambda lookup, seq: lookup.hash_seed)


def an_adapter_left_out_of_the_scope(monkeypatch):
    monkeypatch.setattr(
        "tests.simulation.world.with_adapter", lambda sampling, digest: replace(sampling, adapter=digest)
    )


def an_adapters_place_freed_by_its_first_user(monkeypatch):
    release = AdapterPlaces.release
    monkeypatch.setattr(AdapterPlaces, "release", lambda *given: [release(*given), release(*given)])
    monkeypatch.setattr(AdapterPlaces, "place_of", lambda places, digest: places._places.get(digest, 0))


def test_a_receiver_turns_down_pages_of_another_scope(monkeypatch):
    submit = WorkerCore._submit

    def with_another_scope(core, id, message, now):
        if isinstance(message.handoff, Import):
            message.sampling = replace(message.sampling, cache_scope=b"other")
        submit(core, id, message, now)

    monkeypatch.setattr(WorkerCore, "_submit", with_another_scope)
    world = run(find_seed(2, lambda seed: World(seed).weather == "calm"))
    assert world.seen["length"] and not world.seen["bytes"]


def a_snapshot_one_token_stale(monkeypatch):
    plan = StateCache._plan

    def plan_it_early(*given):
        snapshot = plan(*given)
        return snapshot and snapshot._replace(position=max(1, snapshot.position - 1))

    monkeypatch.setattr(StateCache, "_plan", plan_it_early)


def no_pin_on_the_snapshot_of_a_hit(monkeypatch):
    start_state = KVCache._start_state

    def start_and_let_go(cache, states, seq, *rest):
        loads = start_state(cache, states, seq, *rest)
        for page in reversed(seq.sources):  # at the front of the queue for eviction
            cache._pool.release([page])
            if page in cache._pool._cached:
                cache._pool._cached.move_to_end(page, last=False)
        seq.sources = []
        return loads

    monkeypatch.setattr(KVCache, "_start_state", start_and_let_go)


def state_sent_with_the_first_pages(monkeypatch):
    send_pages = Exporter._send_pages

    def send_everything(exporter, export, route, grant):
        send_pages(exporter, export, route, grant)
        if grant.state and not export.has_sent_state:
            exporter._write_state(export, route, grant)

    monkeypatch.setattr(Exporter, "_send_pages", send_everything)


def old_state_left_in_a_page_of_kv(monkeypatch):
    install = KVCache.install
    monkeypatch.setattr(KVCache, "install", lambda *given: install(*given)._replace(to_clear=[]))


@pytest.mark.parametrize(
    ("sabotage", "seed"),
    [
        (a_page_given_back_before_it_is_cleared, 3325),
        (one_cache_for_all_scopes, 3),
        (an_adapter_left_out_of_the_scope, 54),
        (an_adapters_place_freed_by_its_first_user, 43),
        (a_snapshot_one_token_stale, 13),
        (no_pin_on_the_snapshot_of_a_hit, 61),
        (state_sent_with_the_first_pages, 31),
        (old_state_left_in_a_page_of_kv, 1),
        (no_quarantine, 173),
        (no_attempt_check_before_a_copy, 26),
        (no_error_taken_for_proof, 51),
        (a_window_page_freed_one_token_early, 23),
        (no_check_of_the_window_at_a_hit, 29),
        (no_check_of_the_weights, 4),
        (no_attempt_check_in_the_router, 138),
        (no_pin_on_a_page_being_saved, 173),
        (silence_taken_for_exit, 775),
    ],
)
def test_a_missing_safeguard_shows_as_wrong_output(sabotage, seed, monkeypatch):
    sabotage(monkeypatch)
    monkeypatch.setattr(World, "_check_books", lambda world: None)  # a client must see it, not an audit
    find_seed(seed, fails_with("wrong tokens", "wrong logprobs"))


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "seed"),
    [(JobGroup, "_spare", 100, 255), (Dispatcher, "_count_crash", lambda *_: None, 57)],
    ids=["no limit on spreading", "no shared count"],
)
def test_without_the_crash_budget_one_request_crashes_too_many_workers(
    owner, name, sabotage, seed, monkeypatch
):
    monkeypatch.setattr(owner, name, sabotage)
    find_seed(seed, fails_with("one request crashed too many workers"))
