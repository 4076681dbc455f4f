"""The plan for unequal tensor-parallel sizes, carried out on arrays."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve.cli.launch import supervisor
from pdserve.common.config.engine import EngineConfig
from pdserve.common.errors import UsageError
from pdserve.common.layout import KVLayout, PoolLayout, Shard, StateLayout
from pdserve.common.peers import Endpoint, WorkerRef
from pdserve.handoff.outbox import Route, Write
from pdserve.models.architectures import parse_spec
from pdserve.models.shapes import SHAPES
from pdserve.transfer.plan import PageMove, have_traffic, plan_ranks
from pdserve.worker.executor.commands import Listen, RankReply
from pdserve.worker.executor.transfers import Transfers

PAGES = 6


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([1, 2, 3, 4, 6, 8]), st.integers(1, 3), st.integers(1, PAGES))
def test_every_byte_is_written_exactly_once(data, kv_heads, layers, count):
    sizes = st.sampled_from([n for n in range(1, 17) if kv_heads % n == 0 or n % kv_heads == 0])
    sending, receiving = data.draw(sizes), data.draw(sizes)
    sources, targets = (data.draw(st.permutations(range(PAGES)))[:count] for _ in range(2))
    layout = KVLayout(layers, kv_heads, 2, 3, 1)
    whole = np.arange(PAGES * layout.page_bytes).reshape(layout.shape(PAGES))
    cut, pool = data.draw(st.integers(0, layers)), PoolLayout((layout,))
    moves = [PageMove("kv", 0, sources, targets, part) for part in (range(cut), range(cut, layers)) if part]
    for receiver in (Shard(rank, receiving) for rank in range(receiving)):
        expected = np.full(layout.of(receiver).shape(PAGES), -1)
        expected[targets] = whole[sources][:, :, receiver.kv_heads(kv_heads)]
        got, writes = np.full(expected.size, -1), np.zeros(expected.size, int)
        for sender in (Shard(rank, sending) for rank in range(sending)):
            held = whole[:, :, sender.kv_heads(kv_heads)].flatten()
            for _, source, target, length in (
                s for m in moves for s in plan_ranks(pool, sender, receiver, m)
            ):
                got[target : target + length] = held[source : source + length]
                writes[target : target + length] += 1
        assert (got == expected.flatten()).all()
        assert (writes == (got >= 0)).all()


def state_of(state, shard):
    """A rank's state, with each byte named by its place in the unsharded one."""
    whole = np.arange(state.total_bytes).reshape(-1, 4)
    parts = [whole[part(layer)] for part in (state.matrices, state.pending) for layer in range(state.layers)]
    keys = state.key_heads * state.key_dim
    taps = np.split(whole[state.conv_inputs(0).start :], state.layers * state.taps)
    parts += [part for tap in taps for part in np.split(tap, [keys, 2 * keys])]
    return np.concatenate([np.split(part, shard.size)[shard.rank] for part in parts]).flatten()


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8]))
def test_state_and_groups_of_other_shapes_reach_each_rank_exactly_once(data, kv_heads, sending, receiving):
    groups = KVLayout(2, kv_heads, 2, data.draw(st.sampled_from([4, 50])), 2), KVLayout(1, 8, 2, 2, 2)
    layout = PoolLayout(groups, StateLayout(2, 16, 8, 2, 3, 3))
    counts = [layout.of(Shard(0, size)).state_pages for size in (sending, receiving)]
    sources, targets = (data.draw(st.permutations(range(count + 1))) for count in counts)
    moves = [PageMove("kv", None, sources[1:], targets[1:]), PageMove("kv", 1, sources[:1], targets[:1])]
    kv = -2 - np.arange(groups[1].page_bytes).reshape(8, -1)

    def pool_of(shard, pages):
        size, state = layout.of(shard).page_bytes, state_of(layout.state, shard)
        pool, own = np.full((len(pages), size), -1), kv[shard.kv_heads(8)].flatten()
        pool[pages[1:]] = np.pad(state, (0, -len(state) % size), constant_values=-1).reshape(-1, size)
        pool[pages[0], : len(own)] = own
        return pool.flatten()

    for receiver in (Shard(rank, receiving) for rank in range(receiving)):
        expected = pool_of(receiver, targets)
        got, written = np.full(expected.size, -1), 0
        for sender in (Shard(rank, sending) for rank in range(sending)):
            held = pool_of(sender, sources)
            for _, source, target, length in (
                s for m in moves for s in plan_ranks(layout, sender, receiver, m)
            ):
                assert have_traffic(layout, sender, receiver)
                got[target : target + length] = held[source : source + length]
                written += length
        assert (got == expected).all()
        assert written == (expected != -1).sum() == layout.of(receiver).handoff_bytes([0, 1])


class HeldRank:
    def __init__(self, held):
        self._held = held

    def call(self, command, done):
        if isinstance(command, Listen):
            return done(RankReply(endpoints={"x": Endpoint("x", b"")}))
        self._held.append(done)


def test_a_write_is_done_and_settled_only_when_every_pair_of_ranks_is():
    layout, held, results = PoolLayout((KVLayout(1, 4, 2, 2, 1),)), [], []
    sender, receiver = (Transfers([HeldRank(held)] * size, {"kv": layout}, operator.call) for size in (2, 4))
    route = Route(WorkerRef("peer", ""), receiver.listen("x", "peer", 0)[0], 2)
    moves = [PageMove("kv", 0, [1], [2])]
    sender.write(Write(route, 1, moves, layout.page_bytes, lambda *result: results.append(result)))
    held[0](RankReply())
    held[1](RankReply("lost", is_last=False))
    held[2](RankReply("lost", is_last=False))
    held[1](RankReply("lost"))
    assert (len(held), results) == (4, [])
    held[3](RankReply())
    assert results == [("lost", False)]
    held[2](RankReply("lost"))
    assert results[1:] == [("lost", True)]


@pytest.mark.parametrize(
    ("shape", "tp_size", "ep_size", "message"),
    [
        ("8b", 3, 1, "does not divide this model's 32 attention heads: use one of 1, 2, 4, 8, 16, 32"),
        ("8b", 2, 2, "this model is dense"),
        ("30b-a3b", 2, 4, "--ep-size 4 must divide both --tp-size 2"),
    ],
)
def test_sizes_that_do_not_divide(shape, tp_size, ep_size, message):
    with pytest.raises(UsageError, match=message):
        parse_spec(SHAPES[shape]).check_sizes(tp_size, ep_size)


@pytest.mark.parametrize(("shape", "billions"), [("30b-a3b", 30.5), ("16b-mla", 15.7)])
def test_the_large_shapes_have_their_models_sizes(shape, billions):
    spec = parse_spec(SHAPES[shape])
    assert round((spec.layer_parameters + spec.embedding_parameters) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("gpus", "sizes", "expected"),
    [
        (8, [2, 2, 4], [(0, None), (2, None), (4, None)]),
        (4, [2, 4], [(0, 0.45), (0, 0.45)]),
        (2, [1, 1, 1], [(0, 0.45), (1, None), (0, 0.45)]),
    ],
)
def test_up_deals_out_gpus(monkeypatch, gpus, sizes, expected):
    monkeypatch.setattr(supervisor, "gpu_memory", lambda: [80 << 30] * gpus)
    shares = supervisor.share_machine([EngineConfig(tp_size=size) for size in sizes])
    assert [(share.base_gpu_id, share.mem_fraction_static) for share in shares] == expected
    assert [share.tp_size for share in shares] == sizes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "sizes", "words"),
    [
        (8, [8, 8], ["GPUs 0, 1, 2, 3, 4, 5, 6, 7", "need 16 GPUs", "--tp-size of at most 4"]),
        (2, [1, 1, 1], ["GPU 0,", "at most 2 workers"]),
        (1, [1, 1], ["GPU 0,", "--colocated 1"]),
        (8, [4, 4], []),
    ],
)
def test_up_says_when_workers_share_gpus(monkeypatch, caplog, gpus, sizes, words):
    monkeypatch.setattr(supervisor, "gpu_memory", lambda: [80 << 30] * gpus)
    supervisor.share_machine([EngineConfig(tp_size=size) for size in sizes])
    assert bool(caplog.text) == bool(words) and all(each in caplog.text for each in words)
