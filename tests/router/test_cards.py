"""A request that was tokenised for one model must not start on another."""

import asyncio
import contextlib

import pytest

from pdserve.api.config import ApiConfig
from pdserve.api.model import Model
from pdserve.api.prompting.jobs import JobPlanner, PromptSpec
from pdserve.api.schemas.requests import Options
from pdserve.common.card import ModelCard
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.errors import Refused
from pdserve.common.messages import Card, Status
from pdserve.common.net.secret import AccessConfig
from pdserve.common.peers import WorkerInfo
from pdserve.common.stats import Counters, PageCounts
from pdserve.observe.config import ObserveConfig
from pdserve.registry.embedded import EmbeddedDirectory
from pdserve.router.server.service import Router
from pdserve.router.server.spec import RouterSpec
from tests.support.cluster import free_port


def card_of(name):
    return ModelCard(name, name, None, "llama", [], 100, 64, [], {}, None, {}, {})


async def swap_models_under_a_planned_request():
    directory = EmbeddedDirectory(lambda: 0)
    spec = RouterSpec(RoutingConfig(), ApiConfig(), AccessConfig(), ObserveConfig(), SloConfig(), 1)
    router = Router(spec, directory, lambda: 0)

    def join(name, weights=None):
        address = f"127.0.0.1:{free_port()}"
        directory.renew(
            WorkerInfo(name, address, "colocated", 0, "", {"weights": weights or name}, 64, 16, 8, 8)
        )
        router.tick()
        router._heard(name, Status(name, PageCounts(8), Counters(), 0, 0, 0))

    def describe(name):
        router.tick()
        router._heard(name, Card(card_of(name)))
        router.tick()

    def plan():
        planner = JobPlanner(Model(router.card), ApiConfig(), 64, "id")
        return [(sample.job, print) for sample in planner.samples([PromptSpec([1, 2], Options(n=2))])]

    running = asyncio.create_task(router.run())
    await asyncio.sleep(0)
    try:
        join("old")
        describe("old")
        stale, version = plan(), router.fleet.version_of("old")
        router._broken("old", "it was killed")
        join("new")
        for _ in ("before the new card has come", "and after"):
            with pytest.raises(Refused) as refusal:
                router.start(stale)
            assert (refusal.value.status, version.dispatcher.requests) == (503, {})
            describe("new")
        assert "model changed" in refusal.value.message
        router.start(plan())
        assert len(version.dispatcher.requests) == 2

        planned = plan()
        join("updated", weights="new")
        router._broken("new", "it was drained")
        router.tick()
        assert (router.card.name, router.obstacle, version._card_asked) == ("new", None, "updated")
        describe("updated")
        assert router.card.name == "updated"
        for job, _ in planned:
            router.cancel(job.id)
        router.start(planned)  # the weights are the same, so it is still valid
    finally:
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running


def test_a_request_tokenised_for_the_old_model_is_refused_but_survives_a_new_card():
    asyncio.run(swap_models_under_a_planned_request())
