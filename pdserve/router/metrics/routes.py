"""A router's /metrics, /status and /dashboard. With several processes, each answers for all of them."""

import time
from importlib.resources import files

import msgspec
from fastapi import FastAPI, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.api.app import GENERATING_PATHS
from pdserve.api.routes import json_response
from pdserve.common.config.routing import SloConfig
from pdserve.common.errors import Refused
from pdserve.observe.config import ObserveConfig
from pdserve.observe.metrics import CONTENT_TYPE, gateway_families, render, worker_families
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.metrics.departures import Departures
from pdserve.router.metrics.families import model_families, pool_families, request_families
from pdserve.router.metrics.overview import StatusBuilder, recent_slices
from pdserve.router.metrics.pools import PoolMeter
from pdserve.router.metrics.recorder import Recorder
from pdserve.router.metrics.sizing import Sizing
from pdserve.router.metrics.tally import ProcessStats, Tally
from pdserve.router.server.multiprocess.board import STATS, Board, Topic
from pdserve.router.server.service import Router

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; "
    "img-src data:; form-action 'none'; frame-ancestors 'none'"
)


class _ErrorWatch:
    """Sees the status of each reply. Streamed tokens do not pass through here."""

    def __init__(self, app: ASGIApp, recorder: Recorder) -> None:
        self._app = app
        self._recorder = recorder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400:
                self._recorder.answered_with_error(scope["state"]["request_id"], message["status"])
            await send(message)

        await self._app(scope, receive, watch if scope.get("path") in GENERATING_PATHS else send)


def observe_router(app: FastAPI, router: Router, config: ObserveConfig, board: Board, slo: SloConfig) -> None:
    """Add the routes, and start counting. Call it before the app serves."""
    topic = Topic(board, STATS, ProcessStats)
    inherited = topic.read(board.index)  # from the process that this one replaces, if any
    recorder = Recorder(slo, not config.disable_request_log, router.clock, inherited, router.fleet.declared)
    meter = PoolMeter(slo.slo_tpot_ms, slo.slo_itl_ms, router.fleet.declared)
    overview = StatusBuilder(meter, slo.limits_ms)
    departures = Departures()
    page = files(__package__).joinpath("dashboard.html").read_bytes()

    def model_name() -> str:
        try:
            return router.card.name
        except Refused:
            return ""

    def own_stats() -> ProcessStats:
        stats, dispatchers = recorder.stats, [version.dispatcher for version in router.fleet.versions]
        stats.queued = sum(len(dispatcher.queue) for dispatcher in dispatchers)
        stats.in_flight = sum(len(dispatcher.requests) for dispatcher in dispatchers)
        return stats

    def all_stats() -> list[ProcessStats]:
        stats = [own_stats()]
        for index in board.siblings:
            theirs = topic.read(index)
            if not board.heartbeats(index):  # it has exited: its counts remain, but not its requests
                theirs = msgspec.structs.replace(theirs, queued=0, in_flight=0)
            stats.append(theirs)
        return stats

    def observe(ended: list[RoutedRequest], itls: list[float], notes: list[Note]) -> None:
        """Counts change only here, and are published at once, so every process reports the same."""
        recorder.observe(ended, itls, notes)
        topic.publish(own_stats())
        meter.sample(router.workers.values(), time.monotonic())
        departures.observe(router.workers, notes, time.monotonic())

    @app.get("/dashboard")
    async def dashboard() -> Response:
        """A live page. It fetches /status, and asks for the API key if there is one."""
        return Response(page, headers={"content-security-policy": PAGE_POLICY}, media_type="text/html")

    @app.get("/metrics")
    async def metrics() -> Response:
        """Prometheus's text format."""
        stats, workers = all_stats(), list(router.workers.values())
        queued, in_flight = sum(each.queued for each in stats), sum(each.in_flight for each in stats)
        ready = [(worker.info, worker.status) for worker in router.ready if worker.status]
        states = [(worker.info.role, worker.state) for worker in workers]
        recent = Tally.sum(each.during(recent_slices(time.monotonic())) for each in stats)
        total = Tally.sum(each.total for each in stats)
        deaths, by_model = departures.deaths(time.monotonic()), {}
        for model in router.fleet.models:
            own = [death for death in deaths if death.worker.info.model in model.names]
            by_model[model.name] = Sizing(meter, model.workers, recent.of_model(model.names), own).pools
        body = render(
            request_families(total, queued, in_flight, slo),
            model_families(total, by_model),
            pool_families(router.obstacle is None, Sizing(meter, workers, recent, deaths).pools, states),
            worker_families([(worker.info, worker.status) for worker in workers if worker.status]),
            gateway_families(ready, model_name(), queued),
        )
        return Response(body, headers={"content-type": CONTENT_TYPE})

    @app.get("/status")
    async def status() -> Response:
        """The pools, the workers, and the last minutes' throughput, latency and events."""
        workers, events = list(router.workers.values()), list(recorder.worker_events)
        deaths = departures.deaths(time.monotonic())
        name = next((model.name for model in router.fleet.models if not model.obstacle), model_name())
        return json_response(
            overview.build(name, router.obstacle, all_stats(), workers, events, deaths, router.fleet.notices)
        )

    router.observers.append(observe)
    app.add_middleware(_ErrorWatch, recorder)
    app.state.open_paths += ("/dashboard",) if config.protect_metrics else ("/dashboard", "/metrics")
