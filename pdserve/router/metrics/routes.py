"""A router's /metrics, /status and /dashboard. With several processes, each answers for all of them."""

import time
from importlib.resources import files

import msgspec
from fastapi import FastAPI, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.common.config.routing import SloConfig
from pdserve.common.errors import Refused
from pdserve.observe import metrics
from pdserve.observe.config import ObserveConfig
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.metrics.families import pool_families, request_families
from pdserve.router.metrics.overview import StatusBuilder
from pdserve.router.metrics.pools import PoolMeter
from pdserve.router.metrics.recorder import Recorder
from pdserve.router.metrics.tally import ProcessStats, Tally
from pdserve.router.server.multiprocess.board import STATS, Board, Topic
from pdserve.router.server.service import Router

GENERATING_PATHS = frozenset({"/generate", "/v1/completions", "/v1/chat/completions"})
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


class _RouterMetrics:
    def __init__(self, router: Router, config: ObserveConfig, board: Board, slo: SloConfig) -> None:
        self._router = router
        self._board = board
        self._slo = slo
        self._topic = Topic(board, STATS, ProcessStats)
        inherited = self._topic.read(board.index)  # from the process that this one replaces, if any
        self.recorder = Recorder(slo, not config.disable_request_log, router.clock, inherited)
        self._meter = PoolMeter(slo.slo_tpot_ms, slo.slo_itl_ms)
        self._status = StatusBuilder(self._meter, slo.limits_ms)

    def observe(self, ended: list[RoutedRequest], itls: list[float], notes: list[Note]) -> None:
        """Counts change only here, and are published at once, so every process reports the same."""
        self.recorder.observe(ended, itls, notes)
        self._topic.publish(self._own_stats())
        self._meter.sample(self._router.workers.values(), time.monotonic())

    async def metrics(self) -> Response:
        """Prometheus's text format."""
        stats, workers = self._all_stats(), list(self._router.workers.values())
        queued, in_flight = sum(each.queued for each in stats), sum(each.in_flight for each in stats)
        ready = [(worker.info, worker.status) for worker in self._router.ready if worker.status]
        states = [(worker.info.role, worker.state) for worker in workers]
        body = metrics.render(
            request_families(Tally.sum(each.total for each in stats), queued, in_flight, self._slo),
            pool_families(self._router.obstacle is None, self._meter.pools(workers), states),
            metrics.worker_families([(worker.info, worker.status) for worker in workers if worker.status]),
            metrics.gateway_families(ready, self._model(), queued),
        )
        return Response(body, headers={"content-type": metrics.CONTENT_TYPE})

    async def status(self) -> Response:
        """The pools, the workers, and the last minutes' throughput, latency and events."""
        workers, events = list(self._router.workers.values()), list(self.recorder.worker_events)
        status = self._status.build(self._model(), self._router.obstacle, self._all_stats(), workers, events)
        return Response(msgspec.json.encode(status), media_type="application/json")

    def _model(self) -> str:
        try:
            return self._router.card.name
        except Refused:
            return ""

    def _own_stats(self) -> ProcessStats:
        stats, dispatcher = self.recorder.stats, self._router.dispatcher
        stats.queued, stats.in_flight = len(dispatcher.queue), len(dispatcher.requests)
        return stats

    def _all_stats(self) -> list[ProcessStats]:
        stats = [self._own_stats()]
        for index in self._board.siblings:
            theirs = self._topic.read(index)
            if not self._board.heartbeats(index):  # it has exited: its counts remain, but not its requests
                theirs = msgspec.structs.replace(theirs, queued=0, in_flight=0)
            stats.append(theirs)
        return stats


def observe_router(app: FastAPI, router: Router, config: ObserveConfig, board: Board, slo: SloConfig) -> None:
    """Add the routes, and start counting. Call it before the app serves."""
    routes = _RouterMetrics(router, config, board, slo)
    router.observers.append(routes.observe)
    page = files(__package__).joinpath("dashboard.html").read_bytes()

    async def dashboard() -> Response:
        """A live page. It fetches /status, and asks for the API key if there is one."""
        return Response(page, headers={"content-security-policy": PAGE_POLICY}, media_type="text/html")

    app.add_api_route("/dashboard", dashboard)
    app.add_api_route("/metrics", routes.metrics)
    app.add_api_route("/status", routes.status)
    app.add_middleware(_ErrorWatch, routes.recorder)
    app.state.open_paths += ("/dashboard",) if config.protect_metrics else ("/dashboard", "/metrics")
