"""Which model and version a worker joins, and which one a request gets."""

from collections import Counter

import pytest

from pdserve.common.card import ModelCard
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.errors import Refused, UsageError
from pdserve.common.messages import GetCard, Ping, Status, TrafficShares
from pdserve.common.peers import WorkerInfo
from pdserve.common.request import Job, Sampling
from pdserve.common.stats import Counters, PageCounts
from pdserve.common.tenants import Tenant
from pdserve.common.updates import FIRST_EDITION, Control, WeightsRecord, WeightsStatus
from pdserve.router.fleet.fleet import Fleet


class Front:
    """A fleet whose workers answer at once. Several may share their `workers`."""

    def __init__(self, models="", workers=None, name="router"):
        self.fleet = Fleet(name, RoutingConfig(models=models), SloConfig(), self)
        self.workers = {} if workers is None else workers  # by id: its info, and its shares of traffic
        self.now, self.draining, self.may_exit = 0, set(), set()
        self.weights = {}  # by id
        self._sent = []

    def join(self, id, name=None, weights="w", version="", path="/path", role="colocated"):
        info = WorkerInfo(
            id,
            id,
            role,
            0,
            "",
            {"weights": weights},
            64,
            16,
            8,
            8,
            model=name or path,
            is_named=bool(name),
            weight_version=version,
        )
        self.workers[id] = [info, None]
        self.settle()

    def leave(self, id):
        del self.workers[id]
        self.fleet.version_of(id).dispatcher.leave(id, "it was killed", 0)
        self.settle()

    def settle(self):
        for _ in range(4):
            self.fleet.tick({id: info for id, (info, _) in self.workers.items()}, self.now)
            sent, self._sent = self._sent, []
            for id, message in sent:
                if isinstance(message, TrafficShares):
                    self.workers[id][1] = message
                elif isinstance(message, Ping) and message.saw_draining:
                    self.may_exit.add(id)
                elif isinstance(message, GetCard):
                    info = self.workers[id][0]
                    card = ModelCard(
                        info.model, "", None, "", [], 9, 64, [], {}, None, {}, {}, info.weight_version
                    )
                    self.fleet.version_of(id).take_card(id, card)
            for id, (_, traffic) in self.workers.items():
                status = Status(
                    id, PageCounts(8), Counters(), 0, 0, 0, traffic=traffic, draining=id in self.draining
                )
                status.weights = self.weights.get(id)
                self.fleet.version_of(id).dispatcher.handle(id, status, self.now)

    def serves(self, name, tenant=None):
        """The workers that a request for this name may get, or the status of its refusal."""
        try:
            version = self.fleet.choose(name, 0, tenant)
            self.fleet.owner(version.card)[0].check_open(version)
        except Refused as refused:
            return refused.status
        return " ".join(worker.id for worker in version.membership.ready)

    def traffic(self):
        counts = Counter(self.fleet.choose("m", 0).label for _ in range(2000))
        return {label: round(count / 2000, 1) for label, count in counts.items()}

    def send(self, messages):
        self._sent += messages

    connect = disconnect = deliver = record = lambda *_: None


def test_one_model_answers_to_any_name_and_several_only_to_their_own():
    front = Front()
    assert front.serves("a") == 503
    front.join("a1", "a")
    assert [front.serves(name) for name in ("a", "gpt-4", None)] == ["a1"] * 3
    front.join("b1", "b", "other")
    assert [front.serves(name) for name in ("a", "b", "gpt-4", None)] == ["a1", "b1", 404, 400]
    front.leave("b1")
    assert [front.serves(name) for name in ("a", "b", "gpt-4")] == ["a1", 503, 404]
    assert front.fleet.obstacle is None


def test_a_router_stays_reachable_for_the_call_that_its_workers_wait_for():
    front = Front()
    assert not front.fleet.is_repairable
    front.weights["p"] = WeightsStatus(
        Control(), WeightsRecord(FIRST_EDITION, {}), problem="it lacks tensors"
    )
    front.join("p", "m", role="prefill")
    assert "outdated" in front.fleet.obstacle and front.fleet.is_repairable
    front.join("d", "m", role="decode")
    assert front.fleet.obstacle and not front.fleet.is_repairable  # older routers are serving with it
    for _ in range(21):
        front.now += 1
        front.settle()
    assert front.serves("m") == "d"

    front = Front()
    front.join("old", "m", version="1")
    front.join("new", "m", "other", version="2")
    front.fleet.models[0].set_traffic({"1": 1, "2": 0}, "router")
    front.settle()
    front.leave("old")
    assert "share of traffic is 0" in front.fleet.obstacle and front.fleet.is_repairable
    front.leave("new")
    assert not front.fleet.is_repairable


def test_shares_may_name_a_version_by_the_label_of_its_update():
    front = Front()
    front.weights["a"] = WeightsStatus(Control(), WeightsRecord((1, "router"), {}, ("v1", "step-40")))
    front.join("a", "m", version="v1")
    front.join("b", "m", "other", version="v2")
    front.fleet.models[0].set_traffic({"step-40": 90, "v2": 10}, "router")
    front.settle()
    assert front.traffic() == {"v1": 0.9, "v2": 0.1}


def test_a_pause_or_an_update_must_name_one_of_several_models():
    front = Front("a,b")
    front.join("a1", "a")
    assert front.fleet.version_to_change("a") is front.fleet.version_of("a1")
    with pytest.raises(Refused, match="give one of a, b as `model`"):
        front.fleet.version_to_change(None)


def test_a_rolling_change_of_name_ends_with_one_model():
    front = Front()
    front.join("a1", "a")
    front.join("b1", "b")  # the same weights
    assert [front.serves(name) for name in ("a", "b")] == ["a1", "b1"]
    front.leave("a1")
    assert [front.serves(name) for name in ("a", "b", "gpt-4", None)] == ["b1"] * 4


def test_a_declared_model_is_never_answered_by_another():
    front = Front("org/a:ttft=500, llama:8b : itl=25.5")
    front.join("b1", "llama:8b", "b")
    assert [front.serves(name) for name in ("org/a", None, "llama:8b")] == [503, 503, "b1"]
    front.join("a1", path="org/a")
    assert [front.serves(name) for name in ("org/a", None)] == ["a1", "a1"]
    assert [front.fleet.slo_of(model).limits_ms for model in front.fleet.models] == [
        {"ttft": 500},
        {"itl": 25.5},
    ]


@pytest.mark.parametrize("models", ["a:ttft=fast", "a:e2e=5", "a,a", ":ttft=5"])
def test_a_bad_list_of_models_is_refused(models):
    with pytest.raises(UsageError, match="--models"):
        RoutingConfig(models=models)


def test_without_names_equal_weights_are_one_model_and_others_are_refused():
    front = Front()
    front.join("first", path="/mnt/one")
    front.join("elsewhere", path="/data/one")
    front.join("named", "chat")
    front.join("wrong", weights="other", path="/mnt/two")
    assert (front.serves("anything"), len(front.fleet.models)) == ("first elsewhere named", 1)
    assert "--weight-version" in front.fleet.version_of("wrong").membership.workers["wrong"].problem


def test_a_model_that_restarts_under_another_name_is_still_the_only_one():
    front = Front()
    front.join("old", "a")
    front.leave("old")
    front.join("new", "b", "other")
    assert [front.serves(name) for name in ("a", "b")] == ["new", "new"]


def test_every_router_divides_traffic_by_the_shares_that_one_was_given():
    first = Front()
    for id, version in [("a", "v1"), ("b", "v2"), ("c", "v2"), ("d", "v2"), ("e", "v2")]:
        first.join(id, "m", version, version)
    second = Front(workers=first.workers, name="second")
    second.settle()
    assert first.traffic() == second.traffic() == {"v1": 0.2, "v2": 0.8}
    for setter, shares, traffic in [
        (second, {"v1": 90, "v2": 10}, {"v1": 0.9, "v2": 0.1}),
        (first, {"v1": 1}, {"v1": 1}),
        (first, {"v1": 1, "v2": 0}, {"v1": 1}),
    ]:
        setter.fleet.models[0].set_traffic(shares, setter.fleet.name)
        late = Front(workers=first.workers, name="late")
        for front in (setter, first, second, late):
            front.settle()
        assert first.traffic() == second.traffic() == late.traffic() == traffic
    assert [first.serves(name) for name in ("m@v2", "m@v3")] == ["b c d e", 404]
    with pytest.raises(Refused, match="Give a share above 0 to a version that has workers: v1, v2"):
        first.fleet.models[0].set_traffic({"V1": 1}, "")
    with pytest.raises(Refused, match="No version has the label 'V1', and v1 is not listed"):
        first.fleet.models[0].set_traffic({"V1": 95, "v2": 5}, "")
    first.leave("a")
    assert first.serves("m") == 503


@pytest.mark.parametrize("version", ["", "v2"])
def test_other_weights_with_no_name_never_answer_for_a_named_model(version):
    front = Front()
    front.join("chat1", "chat", version="v1")
    front.join("stray", weights="other", version=version, path="/other")
    assert [front.serves("chat") for _ in range(20)] == ["chat1"] * 20
    assert front.serves("/other") == "stray"


def test_a_tenant_gets_its_own_models_and_does_not_hear_of_others():
    front, tenant = Front("secret,mine"), Tenant(name="t", models=("mine",))
    front.join("m1", "mine")
    names = (None, "mine", "secret", "secret@v1", "gpt-4")
    assert [front.serves(name, tenant) for name in names] == ["m1", "m1", 403, 403, 404]
    for name in names[2:]:
        with pytest.raises(Refused, match=r": mine\.$"):
            front.fleet.find(name, tenant)


def test_a_tenant_keeps_its_model_while_only_the_path_and_the_version_change():
    front, tenant = Front(), Tenant(name="t", models=("/one",))
    front.join("old", version="v1", path="/one")
    front.join("new", weights="other", version="v2", path="/two")
    assert {front.serves("/one", tenant) for _ in range(40)} == {"old", "new"}
    front.leave("old")
    assert front.serves("/one", tenant) == "new"


def test_a_versions_last_worker_may_not_exit_until_its_queue_is_empty():
    front = Front()
    front.join("old", "m", "one", "v1")
    front.join("new", "m", "two", "v2")
    dispatcher = front.fleet.version_of("old").dispatcher
    jobs = [Job(str(number), [1] * 10, Sampling(2)) for number in range(40)]
    dispatcher.start(jobs, 0)
    assert len(dispatcher.queue) > 1
    front.draining.add("old")
    for job in jobs:
        front.now += 0.5
        front.settle()
        if not dispatcher.queue:
            break
        assert not front.may_exit and front.serves("m") == "new"
        dispatcher.cancel(job.id)
    front.now += 0.5
    front.settle()
    assert front.may_exit == {"old"}
    assert all(request.source for request in dispatcher.requests.values()) and dispatcher.requests


def test_an_update_in_place_names_one_version_and_takes_no_others_label():
    front = Front()
    front.join("a", "m", version="v1")
    assert front.fleet.version_to_change(None, "v2").label == "v1"
    front.join("b", "m", "other", version="v2")
    with pytest.raises(Refused, match="m@v1 or m@v2"):
        front.fleet.version_to_change("m")
    with pytest.raises(Refused, match="Another version has the label v2"):
        front.fleet.version_to_change("m@v1", "v2")
    assert front.fleet.version_to_change("m@v2", "v2").label == "v2"


def test_a_model_that_cannot_serve_beside_one_that_can_is_not_blamed_on_the_cluster():
    front = Front("chat,coder")
    assert front.fleet.obstacle and not front.fleet.notices
    front.join("c", "coder")
    assert front.fleet.notices == ["chat cannot serve: no worker has joined."]
    with pytest.raises(Refused, match="The requested model is not ready"):
        front.fleet.choose("chat", 0)
    with pytest.raises(Refused, match="The requested model is not ready"):
        front.fleet.version_to_change("chat")
    front.join("a", "chat", "other")
    assert not front.fleet.notices
