"""Where recurrent state has snapshots, and so prefix hits. The hashing model checks every reply."""

import pytest

from pdserve.common.layout import request_pages
from pdserve.router.workers.cache_index import CacheIndex
from tests.engine.test_scheduler import PAGE, Engine, prompt_of

END_OF_TURN = 1000  # outside the random prompts' vocabulary, and their replies'
STATE_PAGES = 30  # so large that short prompts take no periodic snapshots


def hybrid(pages=1000, chunk=500, **settings):
    state = {"state_pages": STATE_PAGES, "turn_ends": frozenset([END_OF_TURN]), "reply_snapshot_tokens": 16}
    return Engine(pages, chunk, state=state | settings)


def serve(engine, prompt, count=1):
    seq = engine.add(prompt, count)
    engine.finish()
    return seq


def test_the_same_prompt_hits_near_its_end_and_takes_no_extra_step():
    engine = hybrid()
    serve(engine, prompt_of(1, 100))
    assert engine.scheduler.counters.steps == 1
    assert serve(engine, prompt_of(1, 100)).cached_tokens == 88


def test_a_next_turn_hits_though_its_template_drops_the_end_of_the_last_prompt():
    engine = hybrid()
    first = serve(engine, prompt_of(1, 101), 3)
    assert serve(engine, first.tokens[:97] + prompt_of(2, 30)).cached_tokens == 92


def test_a_next_turn_hits_near_the_end_of_the_reply_which_keeps_one_snapshot():
    engine = hybrid()
    first = serve(engine, prompt_of(1, 100), 90)
    assert engine.scheduler.cache.counts().cached == 189 // PAGE + 2 * STATE_PAGES
    assert serve(engine, first.tokens + prompt_of(2, 10)).cached_tokens == 176


def test_a_system_prompt_hits_from_its_second_use():
    engine, system = hybrid(), [*prompt_of(1, 61), END_OF_TURN]
    hits = [serve(engine, [*system, *prompt_of(n, 40), END_OF_TURN, 5]).cached_tokens for n in (2, 3)]
    assert hits == [0, 60]


def test_any_other_shared_prefix_hits_from_its_third_use():
    engine = hybrid()
    assert [serve(engine, prompt_of(1, 62) + prompt_of(n, 40)).cached_tokens for n in (2, 3, 4)] == [0, 0, 60]


def test_requests_that_come_together_wait_for_the_snapshot_that_they_share():
    engine = hybrid(chunk=32)
    samples = [engine.add(prompt_of(1, 100), 5, seed=n, has_siblings=True) for n in range(3)]
    others = [engine.add(prompt_of(1, 62) + prompt_of(n, 40), 5) for n in (2, 3, 4)]
    engine.finish()
    assert [seq.cached_tokens for seq in samples + others] == [0, 88, 88, 0, 60, 60]


def test_a_long_prompt_has_snapshots_on_its_way():
    engine = hybrid(chunk=50, state_pages=10)  # one every 80 tokens at most
    serve(engine, prompt_of(1, 400))
    assert serve(engine, prompt_of(1, 350) + prompt_of(2, 20)).cached_tokens == 300


@pytest.mark.parametrize("requests", [1, 3])
def test_the_smallest_pool_serves_its_longest_request_again_and_again(requests):
    engine = hybrid(request_pages((None,), PAGE, 120, STATE_PAGES))
    assert engine.scheduler.cache.total_tokens == 120
    for _ in range(2):
        seqs = [engine.add(prompt_of(1, 60), 60, seed=n) for n in range(requests)]
        engine.finish()
    assert len(seqs[-1].tokens) == 120


def test_short_requests_and_a_long_one_can_each_use_the_whole_pool():
    engine = hybrid(8 * (STATE_PAGES + 2))
    for n in range(8):
        engine.add(prompt_of(n, 5), 3)
    engine.step()
    running = [seq.cache for seq in engine.scheduler.running]
    assert engine.scheduler.cache.used_by_kind(running) == {"full": 16, "state": 8 * STATE_PAGES}
    engine.finish()
    serve(engine, prompt_of(9, (6 * STATE_PAGES + 16) * PAGE - 1))


def test_a_router_counts_only_what_a_snapshot_covers():
    engine, index = hybrid(), CacheIndex(has_state=True)
    hashes = serve(engine, prompt_of(1, 100)).cache.hashes
    index.update(engine.scheduler.cache.events_since(0), 0)
    assert [index.match(hashes[:pages]) for pages in (25, 22, 21)] == [22, 22, 0]
