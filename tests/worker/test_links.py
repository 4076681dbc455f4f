"""Links between real worker cores on a fake clock: with real probe buffers and transports, and with a cut."""

import contextlib
import queue
from collections import Counter
from functools import partial

import pytest

from pdserve.cache.manager import CacheConfig
from pdserve.common.card import ModelCard
from pdserve.common.config.handoff import HandoffConfig
from pdserve.common.layout import KVLayout, PoolLayout, Shard
from pdserve.common.messages import Export, Import, Ping, Probe, Probed, Submit
from pdserve.common.peers import PROBE_SLOTS, WorkerInfo, WorkerRef
from pdserve.common.request import Sampling
from pdserve.common.system.memory import KV_REGION, host_region
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.step import StepResult
from pdserve.worker.core import WorkerCore
from pdserve.worker.executor.commands import LocalRank, RankReply, Send
from pdserve.worker.executor.transfers import Transfers, rank_id
from tests.transfer.peers import take_outbox

LAYOUTS = {KV_REGION: PoolLayout((KVLayout(layers=2, kv_heads=4, page_size=4, head_dim=8, element_bytes=2),))}
CARD = ModelCard("fake", "fake", None, "fake", [], 100, 4096, [], {}, None, {}, {})
PAGES = 16
TICK = 0.1


class Port(LocalRank):
    """One rank. Its writes to the (transport, receiving rank) pairs in `lost` move nothing."""

    def __init__(self, shard):
        self.pool = host_region(PAGES + 1, LAYOUTS[KV_REGION].of(shard).page_bytes)
        super().__init__({KV_REGION: self.pool}, None)
        self.lost, self.written_to = set(), set()

    def call(self, command, done):
        if isinstance(command, Send):
            self.written_to.add(command.peer_id)
            if (command.peer.transport, command.peer_id) in self.lost:
                return done(RankReply())
        super().call(command, done)


class Worker:
    def __init__(self, name, ranks, backend, config, stack):
        self.name, self.ref = name, WorkerRef(name, name)
        self.ports = [stack.enter_context(contextlib.closing(Port(Shard(n, ranks)))) for n in range(ranks)]
        self.finished = queue.SimpleQueue()
        self.transfers = Transfers(self.ports, LAYOUTS, lambda *call: self.finished.put(partial(*call)))
        endpoints = self.transfers.listen(backend, name, 0)
        info = WorkerInfo(name, name, "colocated", 0, "", {}, 4096, 4, PAGES, 4, endpoints, ranks)
        scheduler = Scheduler(SchedulerConfig(CacheConfig(PAGES, 4), chunk_tokens=50, max_running=4))
        self.core = WorkerCore(info, CARD, scheduler, self.transfers, LAYOUTS, config)
        self.partners, self.log, self.events = [], [], []

    def link(self, peer):
        return self.core.links.states()[peer.name]


class Network:
    """In each tick every worker takes a turn, and then the writes that they began all finish."""

    def __init__(self, stack):
        self.now, self.workers = 0.0, {}
        self.drops = lambda envelope: False
        self._stack = stack

    def add(self, name, ranks=1, backend="tcp", partners=(), **settings):
        worker = self.workers[name] = Worker(name, ranks, backend, HandoffConfig(**settings), self._stack)
        worker.partners = [partner.ref for partner in partners]
        return worker

    def run(self, condition, seconds=5):
        """The fake seconds until it holds."""
        began = self.now
        self._tick()
        while not condition():
            assert self.now - began < seconds, [worker.log for worker in self.workers.values()]
            self._tick()
        return self.now - began

    def wait(self, seconds):
        end = self.now + seconds
        self.run(lambda: self.now >= end, seconds + 1)

    def submit(self, name, prefill, decode):
        for worker, handoff in (prefill, Export(name, decode.ref)), (decode, Import(name)):
            worker.events.clear()
            worker.core.handle(b"r", Submit(name, 1, [7] * 10, 10, Sampling(max_tokens=3), handoff), self.now)

    def _tick(self):
        self.now += TICK
        begun = [(worker, self._turn(worker)) for worker in self.workers.values()]
        for worker in self.workers.values():
            for port in worker.ports:  # as the padding rows of a step do
                port.pool.buffer[: port.pool.page_bytes] = bytes(port.pool.page_bytes)
        for worker, count in begun:
            for _ in range(count + worker.finished.qsize() * (not count)):
                worker.finished.get(timeout=60)()

    def _turn(self, worker):
        core = worker.core
        core.handle(b"r", Ping(worker.partners), self.now)
        core.tick(self.now)
        core.advance(self.now)
        if step := core.plan(self.now):
            rows = len(step.decode_slots) + sum(chunk.samples for chunk in step.chunks)
            core.step_done(StepResult([1] * rows), self.now)
        out = take_outbox(core)
        worker.log += out.log_lines
        worker.events += [output.event for output in out.outputs.get(b"r", []) if output.event]
        for address, envelope in out.peer_messages:
            if not self.drops(envelope):
                self.workers[address].core.handle(b"peer", envelope, self.now)
        for write in out.writes:
            worker.transfers.write(write)
        for job in out.nonce_jobs:
            worker.transfers.run_nonce_job(job)
        return len(out.writes) + len(out.nonce_jobs)


@pytest.fixture
def net():
    with contextlib.ExitStack() as stack:
        yield Network(stack)


@pytest.mark.parametrize("backend", ["local", "tcp"])
@pytest.mark.parametrize(("senders", "receivers"), [(1, 1), (2, 2), (1, 4), (4, 2), (8, 2), (2, 8)])
def test_no_link_is_proved_while_any_pair_of_ranks_moves_nothing(net, backend, senders, receivers):
    decode = net.add("d", receivers, backend)
    prefill = net.add("p", senders, backend, [decode])
    net.run(lambda: prefill.link(decode).transport)
    pairs = [(rank, peer) for rank, port in enumerate(prefill.ports) for peer in sorted(port.written_to)]
    assert {peer for _, peer in pairs} == {rank_id("d", rank) for rank in range(receivers)}
    for rank, peer in pairs:  # the nonce of the last good probe is still in the receiver's memory
        prefill.ports[rank].lost = {(backend, peer)}
        prefill.core.links.reverify(decode.ref)
        net.run(lambda: prefill.link(decode).problem)
        net.wait(3)
        link = prefill.link(decode)
        assert link.transport is None and prefill.log[-1] == link.problem
        assert f"from rank {rank} to rank {peer[2:] or 0} reported success, but" in link.problem
        prefill.ports[rank].lost = set()
        net.run(lambda: prefill.link(decode).transport)


def test_a_transport_that_moves_nothing_gives_way_to_the_next(net):
    decode = net.add("d", backend="auto")
    prefill = net.add("p", backend="auto", partners=[decode])
    prefill.ports[0].lost = {("local", "d")}
    net.run(lambda: prefill.link(decode).transport)
    assert prefill.link(decode).transport == "tcp"
    assert "local: the test write" in prefill.log[-1]


def test_senders_that_probe_at_once_do_not_disturb_each_other(net):
    decode = net.add("d", 2)
    broken, *others = [net.add(f"p{n}", 1 + n % 2, partners=[decode]) for n in range(6)]
    broken.ports[0].lost = {("tcp", "d/1")}
    net.run(lambda: broken.link(decode).problem and all(p.link(decode).transport for p in others))
    assert [len(prefill.log) for prefill in others] == [1] * 5  # each at its first try


def test_a_slot_is_given_again_only_after_its_sender_has_long_been_silent(net):
    decode = net.add("d")
    steady = net.add("p", partners=[decode])
    steady.core.links.route(decode.ref, 0)
    ((_, greeting),) = take_outbox(steady.core).peer_messages
    for number in range(2 * PROBE_SLOTS):
        for sender in (steady.ref, WorkerRef(str(number), "")):
            decode.core.links.handle(sender, greeting.body, 0)
    slots = [letter.body.probe_slot for _, letter in take_outbox(decode.core).peer_messages]
    assert set(slots[::2]) == {0} and set(slots[1::2]) == set(range(1, PROBE_SLOTS))


def test_lost_probe_messages_are_repeated_and_an_unanswered_probe_is_reported(net):
    decode = net.add("d")
    prefill = net.add("p", partners=[decode])
    net.drops = lambda envelope: isinstance(envelope.body, Probed)
    net.run(lambda: prefill.link(decode).problem, 15)
    assert "did not confirm" in prefill.link(decode).problem
    seen = Counter()

    def drop_the_first_of_each(envelope):
        seen[type(envelope.body)] += 1
        return type(envelope.body) in (Probe, Probed) and seen[type(envelope.body)] == 1

    net.drops = drop_the_first_of_each
    net.run(lambda: prefill.link(decode).transport, 8)


@pytest.mark.parametrize("deaf", ["p", "d", "pd"])
def test_hand_offs_are_kept_as_soon_as_a_cut_link_is_known_dead(net, deaf):
    decode = net.add("d")
    prefill = net.add("p", partners=[decode])
    decode.partners = [prefill.ref]  # its own greetings must not pass for answers
    net.run(lambda: prefill.link(decode).transport)
    net.drops = lambda envelope: envelope.receiver in deaf
    net.submit("cut", prefill, decode)
    net.run(lambda: prefill.link(decode).problem, 10)
    assert prefill.events == ["kept"]
    assert "request cut stays here: the link from p to d is down: d does not answer at d" in prefill.log
    net.wait(40)
    net.drops = lambda envelope: False
    net.run(lambda: prefill.link(decode).transport, 3)
    net.submit("healed", prefill, decode)
    net.run(lambda: "length" in decode.events)
    assert prefill.events == ["handed_off"]


@pytest.mark.parametrize(("is_cut", "reason"), [(True, "p to d has been silent"), (False, "no room")])
def test_a_short_grant_timeout_blames_room_only_if_the_link_works(net, is_cut, reason):
    decode = net.add("d")
    prefill = net.add("p", partners=[decode], grant_timeout=4)
    net.run(lambda: prefill.link(decode).transport)
    net.drops = lambda envelope: is_cut
    decode.core.scheduler.cache._pool.take([], PAGES)
    net.submit("waits", prefill, decode)
    net.run(lambda: prefill.events)
    assert reason in prefill.log[-1]


def test_a_receiver_knows_of_pages_that_left_before_the_drafter_caught_up(net):
    decode, prefill = net.add("d"), net.add("p")
    net.submit("drafted", prefill, decode)
    (sent,), (received,) = prefill.core.attempts, decode.core.attempts
    sent.seq.cache.undrafted_from = 4
    net.run(lambda: prefill.core.scheduler.counters.kv_bytes_sent)
    assert not prefill.events
    sent.seq.cache.undrafted_from = None
    net.run(lambda: prefill.events == ["handed_off"])
    assert received.seq.cache.undrafted_from == 4


def test_closing_a_gate_does_not_wait_for_a_copy_under_way(net):
    worker, closed = net.add("d"), []
    gate = worker.ports[0].gate
    worker.transfers.open(1, [2], lambda: None)
    with gate.copying(1) as permit:
        worker.transfers.close(1, closed.append)
        permit.received_bytes += 5
        assert worker.finished.empty() and not closed and not permit.open
    worker.finished.get(timeout=60)()
    assert closed == [5]
