"""Each mechanism against its absence: the real router and workers, on the H100's step times."""

from collections import Counter
from dataclasses import replace

import pytest

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.shape import ConversationShape, Piece, Schedule, TurnShape
from pdserve.bench.workload.source import Workload
from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.config.routing import RoutingConfig
from pdserve.common.errors import UsageError
from pdserve.common.request import Sampling
from pdserve.sim import replay
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Layout, PoolConfig
from pdserve.sim.profile import load_profile
from pdserve.sim.replay import Simulation

H100 = ClusterSpec(load_profile("h100-8b"))
TIGHT, NONE = Slo(1000, None, 25), Slo()


def traffic(rate, **config):
    return Workload(WorkloadConfig(**config), LoadConfig(rate=rate)).schedule()


def requests(*rows):
    """Each is when, prompt tokens and reply tokens; and then a key, if it shares its prompt."""
    turns = (
        TurnShape((Piece(row[3] if row[3:] else 100 + n, row[1]),), row[2]) for n, row in enumerate(rows)
    )
    return Schedule(tuple(ConversationShape((turn,), row[0]) for turn, row in zip(turns, rows, strict=True)))


def run(layout, schedule, slo=NONE, setup=H100, **routing):
    return Simulation(replace(setup, routing=RoutingConfig(**routing)), layout, slo).run(schedule)


def computed(result):
    return [worker.prompt_tokens_computed for worker in result.workers]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(colocated=4), Layout(prefill=4, decode=2)])
@pytest.mark.parametrize("blind", ["random", "round_robin", "power_of_two"])
def test_a_next_turn_goes_to_the_worker_that_has_its_history(layout, blind):
    chat = traffic(8, num_requests=72, turns=8, input_len=1000, output_len=10)
    aware, other = run(layout, chat), run(layout, chat, policy=blind, disable_peer_fetch=True)
    assert sum(computed(aware)) < 1.3 * 72 * 1010 < 0.75 * sum(computed(other))
    assert aware.decisions["cached_prefix"] >= 60 and other.decisions == {blind: 72}
    assert sum(computed(run(layout, chat, policy=blind))) < 1.3 * 72 * 1010  # it fetches the history instead


def test_a_hot_prefix_spreads_over_the_workers():
    hot = traffic(100, num_requests=300, shared_prefix_len=4096, input_len=200, output_len=100)
    result = run(Layout(colocated=4), hot)
    assert max(worker.tokens_generated for worker in result.workers) < 0.4 * 300 * 100
    assert result.summary.cached_share > 0.9


def test_a_request_waits_for_a_full_worker_that_has_its_prefix():
    rows = requests((0, 16000, 1, 1), (0, 28000, 2000), *[(3 + n / 10, 16000, 300, 1) for n in range(3)])
    small = replace(H100, pool=PoolConfig(max_total_tokens=30400))
    result = run(Layout(colocated=2), rows, Slo(20000, None, 250), small)
    assert min(request.cached_tokens for request in result.requests[2:]) > 15000


def test_a_long_prompt_counts_for_more_than_many_short_ones():
    rows = [(0, 30000, 1)] + [(0.05 + 0.01 * n, 500, 1) for n in range(1, 20)]
    assert computed(run(Layout(prefill=2), requests(*rows))) == [30000, 19 * 500]


def test_the_decode_worker_that_has_the_prefix_is_sent_only_the_rest():
    result = run(Layout(prefill=1, decode=4), requests((0, 300, 50), (0.1, 8000, 50, 1), (2, 8100, 50, 1)))
    _, first, again = (record.timings.decode_worker for record in result.requests)
    assert first == again != "decode-0"


def test_a_prompt_returns_from_the_host_far_sooner_than_it_is_computed():
    small = replace(H100, pool=PoolConfig(max_total_tokens=40000))
    rows = requests((0, 32000, 1, 1), (5, 39000, 1), (10, 32000, 1, 1))
    hosted = replace(small, host=HostCacheConfig(True, hicache_size=20))
    slow, fast = (run(Layout(colocated=1), rows, setup=setup).requests[2] for setup in (small, hosted))
    assert (slow.cached_tokens < 1000, fast.cached_tokens) == (True, 31936)
    assert 5 * fast.ttft_ms < slow.ttft_ms


def test_chunks_fill_the_time_under_the_gap_limit_and_no_more():
    rows = requests(*[(0.01 * n, 1000, 400) for n in range(30)], *[(2 + n / 2, 8192, 2) for n in range(6)])
    paced = run(Layout(colocated=1), rows, TIGHT)
    assert 20 < paced.summary.max_gap_ms.max <= 25  # a new worker leaves room for a dip in power
    assert run(Layout(colocated=1), rows, TIGHT, placement="fixed").summary.max_gap_ms.max > 200
    small, tuned = (
        run(Layout(colocated=1, chunked_prefill_size=size), rows, TIGHT, placement="fixed").requests[-1]
        for size in (256, 512)
    )
    assert paced.requests[-1].ttft_ms < min(0.9 * small.ttft_ms, 1.05 * tuned.ttft_ms)


def test_a_gap_limit_just_over_a_decode_step_leaves_time_for_prompts():
    load = traffic(2, num_requests=30, input_len=1024, output_len=256)
    assert run(Layout(colocated=1), load, Slo(1000, None, 7.5)).summary.attainment == 1


def test_a_limit_that_cannot_be_kept_does_not_stop_the_work():
    load = traffic(20, num_requests=60, input_len=2000, output_len=50)
    hopeless, plain = run(Layout(1, 1), load, Slo(1, None, 1)), run(Layout(1, 1), load)
    assert hopeless.summary.completed == 60
    assert hopeless.summary.duration_s < 2 * plain.summary.duration_s


def test_a_short_prompt_is_computed_where_it_decodes_and_a_long_one_is_split():
    rows = requests((0, 4000, 20, 1), (2, 4100, 20, 1), (4, 4000, 20))
    result = run(Layout(1, 1), rows, TIGHT)
    assert [record.timings.prefill_worker for record in result.requests] == [
        "prefill-0",
        "decode-0",
        "prefill-0",
    ]
    assert result.decisions == {"earliest": 2, "short_prompt": 1}
    assert computed(run(Layout(1, 1), rows))[1] == 0


def test_decode_workers_take_the_prompts_that_the_prefill_pool_cannot():
    load = traffic(8, num_requests=80, input_len=8192, output_len=20)
    helped, alone = (run(Layout(1, 2), load, TIGHT, adaptive_without=off) for off in ("roles", "roles,slack"))
    assert helped.summary.attainment > 0.9 > 0.6 > alone.summary.attainment
    assert helped.decisions["decode_slack"] > 20 and "decode_slack" not in alone.decisions


def test_the_first_token_waits_for_the_hand_off_but_not_past_its_limit():
    rows = requests((0, 8192, 10))
    slow_link = replace(H100, hardware=replace(H100.hardware, link_gbps=30))
    held, free = (
        run(Layout(1, 1), rows, TIGHT, slow_link, adaptive_without=off).requests[0] for off in ("", "hold")
    )
    assert held.max_gap_ms < 10 < 25 < free.max_gap_ms
    assert held.ttft_ms == pytest.approx(free.ttft_ms + free.second_token_ms, abs=0.01)
    slower = replace(H100, hardware=replace(H100.hardware, link_gbps=2))
    late = run(Layout(1, 1), rows, TIGHT, slower).requests[0]
    assert 980 < late.ttft_ms < 1000 < late.second_token_ms


BURST = (
    [(0, 8192, 1)]
    + [(2 + n / 1000, 8192, 1) for n in range(20)]
    + [(2.5 + n / 4, 4096, 1) for n in range(20)]
)


def test_requests_that_are_late_anyway_yield_to_those_that_need_not_be():
    ordered, in_turn = (
        run(Layout(colocated=1), requests(*BURST), TIGHT, adaptive_without=off) for off in ("", "deadlines")
    )
    assert ordered.summary.attainment > 0.5 > 0.2 > in_turn.summary.attainment
    assert ordered.summary.completed == len(BURST)


@pytest.mark.parametrize("priority", [0, 1])
def test_priority_goes_first_and_yet_nothing_starves(priority, monkeypatch):
    """Short prompts, of the given priority, keep the worker busy for far longer than a long one may wait."""
    monkeypatch.setattr(
        replay, "Sampling", lambda tokens: Sampling(tokens, priority=priority * (tokens == 1))
    )
    rows = [(0, 8192, 2), (2, 40000, 2)] + [(1.5 + n / 10.4, 4096, 1) for n in range(200)]
    result = run(Layout(colocated=1), requests(*rows), TIGHT, max_deferral=5)
    assert 6000 < result.requests[1].ttft_ms < 9000
    assert all(record.ttft_ms < 1000 for record in result.requests[2:42])


@pytest.mark.slow
def test_roles_follow_a_swing_each_way_and_do_not_flap():
    few = replace(H100, pool=PoolConfig(max_running_requests=16))
    swing = WorkloadConfig(256, 600, swing_input_len=8192, swing_output_len=8, swing_seconds=40)
    schedule = Workload(swing, LoadConfig(rate=7, duration=80)).schedule()
    simulation = Simulation(few, Layout(3, 1), TIGHT)
    history, heard = [], simulation._cluster._listener

    def listen(*delta):
        decodes = Counter(worker.core.info.role for worker in simulation._cluster.workers.values())["decode"]
        history.extend([decodes] * (history[-1:] != [decodes]))
        heard(*delta)

    simulation._cluster._listener = listen
    result = simulation.run(schedule)
    assert history == [1, 2, 3, 4, 3, 2, 1]
    assert result.summary.completed == schedule.requests and result.summary.attainment > 0.9


def test_adaptive_placement_needs_an_slo_and_knows_its_parts():
    with pytest.raises(UsageError, match="add --slo-ttft-ms"):
        run(Layout(1, 1), requests((0, 1, 1)), placement="adaptive")
    with pytest.raises(UsageError, match="--slo-itl-ms 0: for no limit"):
        run(Layout(1, 1), requests((0, 1, 1)), Slo(100, None, 0))
    with pytest.raises(UsageError, match="no part 'role': give short, slack"):
        RoutingConfig(adaptive_without="short, role")
