"""A request that crashes workers, and workers that change weights, against the dispatcher alone."""

import pytest

from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.messages import AttemptOutput, Frame, LinkState, Refuse, Status
from pdserve.common.peers import WorkerInfo
from pdserve.common.request import Job, Sampling
from pdserve.common.stats import Counters, PageCounts
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.worker.readiness import REFUSAL_SECONDS, Readiness

SPLIT = ["prefill", "decode"] * 4
COLOCATED = ["colocated"] * 8


class Fleet:
    def __init__(self, roles, max_running=64, **routing):
        self.dispatcher = Dispatcher("router", RoutingConfig(**routing), SloConfig())
        self._links = {f"w{number}": LinkState("tcp") for number in range(len(roles))}
        self._max_running = max_running
        for name, role in zip(self._links, roles, strict=True):
            self.join(name, role)

    def join(self, name, role="colocated", weights="old"):
        info = WorkerInfo(name, name, role, 0, "", {"weights": weights}, 4096, 16, 4096, self._max_running)
        self.dispatcher.membership.add(info, 0)
        self.dispatcher.handle(name, Status(name, PageCounts(4096), Counters(), 0, 0, 0, self._links), 0)

    def start(self, name, prompts):
        jobs = [Job(f"{name}.{n}", [hash((name, n)) % 999] * 600, Sampling(9)) for n in range(prompts)]
        self.dispatcher.start(jobs, 0)

    def holding(self, name):
        workers = self.dispatcher.membership.workers.values()
        return [w.id for w in workers if any(job.startswith(name) for job in w.requests)]

    def let_crash(self, name):
        """Every worker that has a part of the request crashes before the router hears of any."""
        crashed = []
        while doomed := self.holding(name):
            for worker in doomed:
                self.dispatcher.leave(worker, "its connection closed", 0)
            crashed += doomed
        return crashed

    def say(self, job, tokens, event=None, detail=""):
        request = self.dispatcher.requests[job]
        output = AttemptOutput(job, request.source.attempt, request.known, tokens, None, event, detail)
        self.dispatcher.handle(request.source.worker.id, Frame([output]), 0)

    @property
    def failures(self):
        return {job: delta.failure for job, delta, _ in self.dispatcher.outbox.deltas if delta.failure}


@pytest.mark.parametrize("policy", ["cache_aware", "round_robin"])
@pytest.mark.parametrize("roles", [SPLIT, COLOCATED], ids=["split", "colocated"])
@pytest.mark.parametrize(("max_retries", "bound"), [(0, 2), (1, 2), (2, 3), (3, 4), (5, 6)])
def test_eight_prompts_crash_no_more_workers_than_one_may(roles, policy, max_retries, bound):
    fleet = Fleet(roles, max_retries=max_retries, policy=policy)
    fleet.start("poison", 8)
    assert 2 <= len(fleet.holding("poison")) <= max(max_retries, 2)
    assert len(fleet.let_crash("poison")) == bound
    assert [failure.status for failure in fleet.failures.values()] == [502] * 8
    assert not fleet.dispatcher.requests


def test_a_request_that_shares_every_worker_with_a_poisonous_one_survives():
    fleet = Fleet(["colocated"] * 3)
    fleet.start("poison", 8)
    fleet.start("innocent", 8)
    assert fleet.holding("poison") == fleet.holding("innocent") == ["w0", "w1", "w2"]
    for name in ("w0", "w1", "w2"):
        fleet.dispatcher.membership.workers[name].state = "unresponsive"  # so that no job moves between them
    fleet.join("w3")
    fleet.join("w4")
    assert len(fleet.let_crash("poison")) == 4
    assert {job.split(".")[0] for job in fleet.failures} == {"poison"}
    assert len(fleet.holding("innocent")) == 1


def test_requests_on_their_last_attempt_keep_apart_even_when_the_load_says_otherwise():
    fleet = Fleet(["colocated"], max_retries=1)
    fleet.start("poison", 1)
    fleet.start("innocent", 1)
    fleet.join("busy")
    fleet.dispatcher.membership.workers["busy"].foreign_decode_tokens = 40_000
    fleet.dispatcher.membership.workers["busy"].foreign_prompt_tokens = 400_000
    fleet.join("idle")
    fleet.let_crash("poison")
    assert list(fleet.failures) == ["poison.0"]


def test_a_large_request_that_waits_for_its_own_workers_holds_up_no_other():
    fleet = Fleet(COLOCATED, max_running=4)
    fleet.start("large", 100)
    fleet.start("small", 1)
    assert (len(fleet.holding("large")), len(fleet.holding("small"))) == (3, 1)
    requests = fleet.dispatcher.requests
    while running := [job for job, request in requests.items() if request.source]:
        fleet.say(running[0], [5], "stop")
    assert not (requests or fleet.failures)


def test_running_and_queued_jobs_fail_when_other_weights_take_over_and_not_before():
    fleet = Fleet(["colocated"], max_running=1)
    fleet.start("open", 4)
    fleet.say("open.0", [5])
    assert len(fleet.dispatcher.queue)
    fleet.dispatcher.leave("w0", "killed", 0)
    fleet.join("same")
    assert fleet.holding("open") == ["same"]
    fleet.join("early", weights="new")
    assert isinstance(fleet.dispatcher.outbox.messages[-1][1], Refuse)
    fleet.dispatcher.leave("same", "killed", 0)
    assert not fleet.failures
    fleet.join("other", weights="new")
    assert (len(fleet.failures), fleet.holding("open")) == (4, [])
    for failure in fleet.failures.values():
        assert (failure.status, "weights is old on same but new on other" in failure.message) == (503, True)
    fleet.start("later", 1)
    assert fleet.holding("later") == ["other"]


def test_a_worker_is_ready_from_its_admission_for_as_long_as_no_router_refuses_it():
    admission = Readiness()
    assert "no router" in admission.problem
    admission.admit(0)
    assert admission.problem is None
    assert admission.refuse("it differs", 1) == admission.problem
    assert admission.refuse("it differs", 1.25) is None  # logged once
    admission.admit(1.5)  # by another router
    assert "it differs" in admission.problem
    admission.admit(1.25 + REFUSAL_SECONDS)
    assert admission.problem is None


def test_each_finished_job_allows_one_more_worker_until_the_first_crash():
    fleet = Fleet(["colocated"] * 8, max_running=2)
    fleet.start("batch", 40)
    assert len(fleet.holding("batch")) == 3
    for number in range(2):
        fleet.say(f"batch.{number}", [1], "stop")
        assert len(fleet.holding("batch")) == 4 + number
    fleet.dispatcher.leave(fleet.holding("batch")[0], "its connection closed", 0)
    running = next(job for job, request in fleet.dispatcher.requests.items() if request.source)
    fleet.say(running, [1], "stop")
    assert len(fleet.holding("batch")) == 4
