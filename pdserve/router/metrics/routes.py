"""A router's /metrics, /status and /dashboard.

With several processes, whichever is asked collects the others' shares. A counter must never fall, or
Prometheus would see a restart and then a burst. So a scrape fails rather than leave a share out, and after
each one every process copies the others' totals, which thus outlive the death of any of them.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING, Literal

import msgspec
from fastapi import FastAPI, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdserve.common.config.slo import SloConfig
from pdserve.common.errors import Refused
from pdserve.observe import metrics
from pdserve.observe.config import ObserveConfig
from pdserve.observe.pools import PoolMeter
from pdserve.observe.tally import Share, Tally
from pdserve.router.metrics.overview import Overviews
from pdserve.router.metrics.recorder import Recorder

if TYPE_CHECKING:
    from pdserve.router.dispatch.outbox import Note
    from pdserve.router.dispatch.requests import RoutedRequest
    from pdserve.router.server.service import Router

Siblings = Callable[[str], Awaitable[list[bytes]]]
Purpose = Literal["metrics", "status", "copy"]

SHARE_PATH = "/status/share"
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


class _Observatory:
    def __init__(self, router: "Router", config: ObserveConfig, siblings: Siblings, slo: SloConfig) -> None:
        self.recorder = Recorder(slo, not config.disable_request_log, router.clock)
        self._meter = PoolMeter(slo.slo_tpot_ms, slo.slo_itl_ms)
        self._router = router
        self._siblings = siblings
        self._slo = slo
        self._process = secrets.token_hex(6)
        self._heard: dict[str, tuple[int, Tally]] = {}  # other processes' totals
        self._copying: asyncio.Task[None] | None = None
        self._overviews = Overviews(self._meter, slo.limits_ms)

    def observe(self, ended: list["RoutedRequest"], gaps: list[float], notes: list["Note"]) -> None:
        self.recorder.observe(ended, gaps, notes)
        self._meter.sample(self._router.workers.values(), time.monotonic())

    async def share(self, purpose: Purpose, since: int = 0) -> Response:
        if purpose == "metrics" and (self._copying is None or self._copying.done()):
            self._copying = asyncio.create_task(self._copy_totals())
        return Response(msgspec.json.encode(self._own_share(purpose, since)), media_type="application/json")

    async def metrics(self) -> Response:
        """Prometheus's text format."""
        share = await self._whole_share("metrics")
        workers = list(self._router.workers.values())
        reports = [(worker.info, worker.status) for worker in workers if worker.status]
        ready = [
            (worker.info, worker.status) for worker in workers if worker.status and worker.state == "ready"
        ]
        waiting = sum(status.waiting for _, status in ready)
        running = sum(status.running for _, status in ready)
        body = metrics.render(
            metrics.request_families(share, self._slo),
            metrics.fleet_families(
                self._router.obstacle is None,
                self._meter.pools(workers),
                [(worker.info.role, worker.state) for worker in workers],
            ),
            metrics.worker_families(reports),
            metrics.gateway_families(ready, share.queued + waiting, running, self._model()),
        )
        return Response(body, headers={"content-type": metrics.CONTENT_TYPE})

    async def status(self) -> Response:
        """The pools, the workers, and the last minutes' throughput, latency and events."""
        now = time.monotonic()
        share = await self._whole_share("status", self._overviews.first_slice_needed(now))
        share.events += self.recorder.worker_events
        router = self._router
        workers = list(router.workers.values())
        overview = self._overviews.make(self._model(), router.obstacle, share, workers, now)
        return Response(msgspec.json.encode(overview), media_type="application/json")

    def _model(self) -> str:
        try:
            return self._router.card.name
        except Refused:
            return ""

    def _own_share(self, purpose: Purpose, since: int) -> Share:
        dispatcher, recorder = self._router.dispatcher, self.recorder
        totals = ({} if purpose == "copy" else self._heard) | {
            self._process: (recorder.updates, recorder.total)
        }
        share = Share(len(dispatcher.queue), len(dispatcher.requests), totals)
        if purpose == "status":
            share.slices = {number: tally for number, tally in recorder.slices.items() if number >= since}
            share.events = list(recorder.request_events)
        return share

    async def _whole_share(self, purpose: Purpose, since: int = 0) -> Share:
        whole = Share()
        try:
            for body in await self._siblings(f"{SHARE_PATH}?purpose={purpose}&since={since}"):
                whole.add(msgspec.json.decode(body, type=Share))
        except Exception as error:
            raise Refused(503, f"Another process of this router gave no figures: {error!r}.") from None
        whole.add(self._own_share("status" if purpose == "status" else "metrics", since))
        self._heard = {process: total for process, total in whole.totals.items() if process != self._process}
        return whole

    async def _copy_totals(self) -> None:
        with suppress(Refused):
            await self._whole_share("copy")


def observe_router(
    app: FastAPI, router: "Router", config: ObserveConfig, siblings: Siblings, slo: SloConfig
) -> None:
    """Add the routes, and start counting. Call it before the app serves.

    `siblings` gives the body of a GET from each other process of this router, or raises if one is silent.
    """
    observatory = _Observatory(router, config, siblings, slo)
    router.observers.append(observatory.observe)
    page = files(__package__).joinpath("dashboard.html").read_bytes()

    async def dashboard() -> Response:
        """A live page. It holds no figures itself, and asks for the API key if there is one."""
        return Response(page, headers={"content-security-policy": PAGE_POLICY}, media_type="text/html")

    app.add_api_route("/dashboard", dashboard)
    app.add_api_route("/metrics", observatory.metrics)
    app.add_api_route("/status", observatory.status)
    app.add_api_route(SHARE_PATH, observatory.share, include_in_schema=False)
    app.add_middleware(_ErrorWatch, observatory.recorder)
    app.state.open_paths += ("/dashboard",) if config.protect_metrics else ("/dashboard", "/metrics")
