"""Fair queuing and shedding: the dispatcher and the scheduler by themselves."""

from collections import Counter

import pytest

from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.errors import Refused
from pdserve.common.messages import AttemptOutput, Frame, Status, Submit
from pdserve.common.peers import WorkerInfo
from pdserve.common.request import Job, Sampling
from pdserve.common.stats import Counters, PageCounts
from pdserve.common.tenants import Flow, Tenant
from pdserve.engine.scheduling.sequence import Request, Sequence
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.server.multiprocess.board import Board
from pdserve.router.server.multiprocess.waiting import SharedWaiting
from tests.engine.test_scheduler import Engine, prompt_of

BIG, SMALL = Tenant(name="big", share=3), Tenant(name="small")


class Front:
    """A dispatcher with one worker, which runs one request at a time and ends each when it is told to."""

    def __init__(self, **routing):
        self.dispatcher = dispatcher = Dispatcher("router", RoutingConfig(**routing), SloConfig())
        dispatcher.membership.add(WorkerInfo("w", "w", "colocated", 0, "", {}, 4096, 16, 1000, 1), 0)
        dispatcher.handle("w", Status("w", PageCounts(1000), Counters(), 0, 0, 0), 0)
        self._served, self.elsewhere = 0, Counter()

    def send(self, name, jobs=1, tenant=None, priority=0):
        made = [
            Job(f"{name}.{n}", prompt_of(n, 10), Sampling(2, priority=priority), tenant=tenant)
            for n in range(jobs)
        ]
        self.dispatcher.start(made, 0, self.elsewhere.total(), lambda: self.elsewhere)

    def serve(self, count):
        """The names of the next requests that are served."""
        names = []
        for _ in range(count):
            submit = [m for _, m in self.dispatcher.outbox.messages if isinstance(m, Submit)][self._served]
            output = AttemptOutput(submit.request, submit.attempt, 10, [1, 1], event="length")
            self.dispatcher.handle("w", Frame([output]), 0)
            self._served += 1
            names.append(submit.request.partition(".")[0])
        return names

    @property
    def shed(self):
        return [job for job, delta, _ in self.dispatcher.outbox.deltas if delta.failure]


def test_a_request_takes_turns_with_an_earlier_batch():
    front = Front()
    front.send("batch", 200)
    front.serve(50)
    front.send("single")
    front.send("pair", 2)
    assert Counter(front.serve(12)) == {"batch": 9, "single": 1, "pair": 2}


def test_one_tenants_requests_keep_their_order():
    front = Front()
    for number in range(20):
        front.send(str(number))
    assert front.serve(20) == [str(number) for number in range(20)]


@pytest.mark.parametrize("batches", [False, True])
def test_tenants_are_served_by_their_shares_whoever_came_first(batches):
    front = Front()
    for tenant in (SMALL, BIG):
        for number in range(1 if batches else 100):
            front.send(f"{tenant.name}.{number}", 100 if batches else 1, tenant)
    assert 58 <= front.serve(80).count("big") <= 61


def test_a_worker_takes_a_request_ahead_of_most_of_a_batch_that_it_already_has():
    engine = Engine(running=2)
    scheduler = engine.scheduler

    def add(number, flow):
        scheduler.add(seq := Sequence(Request(10, Sampling(2), flow=flow), prompt_of(number, 10)))
        return seq

    batch = [add(number, Flow(group="batch")) for number in range(50)]
    while not batch[10].finish:
        engine.step()
    single = add(99, Flow())
    while not single.finish:
        engine.step()
    assert sum(bool(seq.finish) for seq in batch) < 16


def test_a_full_queue_sheds_its_newest_request_of_the_lowest_priority():
    front = Front(max_queued_requests=4)
    for name, priority in [("a", 0), ("b", -10), ("c", -10), ("d", 5)]:
        front.send(name, priority=priority)
    for refused in ({"priority": -10}, {"priority": 0, "jobs": 3}):
        with pytest.raises(Refused, match="4 requests are already waiting"):
            front.send("refused", **refused)
    assert front.shed == []
    front.send("urgent", priority=100)
    front.send("pair", 2, priority=1)
    assert (front.shed, front.dispatcher.unanswered) == (["c.0", "b.0", "a.0"], 4)


def test_a_tenant_cannot_keep_the_queue_to_itself():
    front = Front(max_queued_requests=8)
    for number in range(8):
        front.send(f"small.{number}", tenant=SMALL)
    for number in range(6):
        front.send(f"big.{number}", tenant=BIG)
    for tenant in (SMALL, BIG):
        with pytest.raises(Refused):
            front.send("more", tenant=tenant)
    assert front.shed == [f"small.{number}.0" for number in range(7, 1, -1)]


def test_a_batch_that_has_begun_to_answer_is_not_shed_and_keeps_out_no_higher_priority():
    front = Front(max_queued_requests=4)
    front.send("batch", 5, priority=-1)
    front.serve(1)
    front.send("urgent", 4, priority=1)
    assert front.shed == []
    for priority in (-1, 1):  # the limit still holds for the batch's equals, and for the newcomers'
        with pytest.raises(Refused):
            front.send("more", priority=priority)


def test_requests_in_another_process_keep_out_only_those_that_do_not_outrank_them():
    boards = [first := Board(2), Board(2, 1, first.fd)]
    here, there = Front(max_queued_requests=4), Front()
    there.send("batch", 4, SMALL, priority=-10)
    boards[1].heartbeat(is_ready=True)
    SharedWaiting(boards[1]).publish({"m": there.dispatcher.unanswered_by_kind()})
    here.elsewhere = SharedWaiting(boards[0]).elsewhere("m")
    with pytest.raises(Refused):
        here.send("same", 1, SMALL, priority=-10)
    here.send("other tenant", 1, BIG, priority=-10)
    here.send("urgent", 3, SMALL, priority=100)
    assert (here.shed, here.dispatcher.unanswered) == ([], 4)
    here.send("one more", 1, SMALL, priority=100)
    assert here.shed == ["other tenant.0"]
    with pytest.raises(Refused):
        here.send("too many", 1, SMALL, priority=100)
