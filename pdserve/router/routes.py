"""The router's own routes: health, the fleet, registration and SGLang's information routes."""

from typing import Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response

from pdserve import __version__
from pdserve.api.access import require_admin
from pdserve.common.address import is_loopback
from pdserve.common.errors import Refused
from pdserve.common.messages import Counters, PageCounts, Status
from pdserve.common.peers import PROTOCOL_VERSION, WorkerInfo
from pdserve.common.secret import AccessConfig
from pdserve.registry.embedded import (
    MAX_REGISTRATION_BYTES,
    REGISTER_PATH,
    SIGNATURE_HEADER,
    EmbeddedDirectory,
)
from pdserve.router.fleet import Worker
from pdserve.router.service import Router


def _json(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


def _status(worker: Worker) -> Status:
    return worker.status or Status(worker.id, PageCounts(worker.info.total_pages), Counters(), 0, 0, 0)


def describe(worker: Worker) -> dict[str, Any]:
    info, status = worker.info, _status(worker)
    return {
        "id": info.id,
        "role": info.role,
        "state": worker.state,
        "pid": info.pid,
        "address": info.address,
        "problem": worker.problem or status.problem,
        "running": status.running,
        "waiting": status.waiting,
        "page_size": info.page_size,
        "pages": status.pages,
        "counters": status.counters,
        "links": status.links,
    }


def _load(worker: Worker) -> dict[str, Any]:
    status, page_size = _status(worker), worker.info.page_size
    return {
        "num_running_reqs": status.running,
        "num_waiting_reqs": status.waiting,
        "num_used_tokens": status.pages.used * page_size,
        "max_total_num_tokens": status.pages.total * page_size,
        "token_usage": status.pages.used / status.pages.total,
    }


def _internal_state(worker: Worker) -> dict[str, Any]:
    return {
        "last_gen_throughput": worker.tokens_per_second,
        "avg_spec_accept_length": None,
        "effective_max_running_requests_per_dp": worker.info.max_running,
        "memory_usage": {"token_capacity": worker.info.total_pages * worker.info.page_size},
    }


def server_info(router: Router, worker: Worker) -> dict[str, Any]:
    card, info = router.card, worker.info
    return {
        "served_model_name": card.name,
        "model_path": card.model_path,
        "tokenizer_path": card.tokenizer_path,
        "tp_size": 1,
        "dp_size": 1,
        "disaggregation_mode": "null" if info.role == "colocated" else info.role,
        "max_total_num_tokens": info.total_pages * info.page_size,
        "version": __version__,
        "internal_states": [_internal_state(worker)],
    }


def add_cluster_routes(app: FastAPI, router: Router) -> None:
    @app.get("/health")
    async def health() -> Response:
        """200 once a request can be served; otherwise 503 with the reason."""
        router.check_ready()
        return _json({"status": "ok"})

    @app.get("/workers")
    async def workers() -> Response:
        """Every worker's role, state, pages, counters and links."""
        return _json([describe(worker) for worker in router.dispatcher.workers.values()])

    @app.post("/workers/{worker_id}/drain", dependencies=[Depends(require_admin)])
    async def drain(worker_id: str) -> Response:
        """Have a worker move its requests elsewhere, with their KV, and exit."""
        router.drain(worker_id)
        return _json({"status": "draining"})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def cluster_info() -> Response:
        """The workers' settings, in SGLang's form."""
        ready = router.dispatcher.ready
        decoding = [worker for worker in ready if worker.info.role != "prefill"]
        return _json(
            {
                "internal_states": [_internal_state(worker) for worker in decoding],
                "prefill": [server_info(router, worker) for worker in ready if worker not in decoding],
                "decode": [server_info(router, worker) for worker in decoding],
            }
        )

    @app.get("/v1/loads")
    async def loads() -> Response:
        """Each worker's running requests, queue and KV use."""
        each = [_load(worker) for worker in router.dispatcher.ready]
        return _json(
            {"aggregate": {"total_tokens": sum(load["num_used_tokens"] for load in each)}, "loads": each}
        )

    @app.get("/flush_cache", dependencies=[Depends(require_admin)])
    @app.post("/flush_cache", dependencies=[Depends(require_admin)])
    async def flush_cache() -> Response:
        """Empty every worker's prefix cache. Running requests go on."""
        await router.flush_caches()
        return _json({"status": "ok"})


def add_registry_route(
    app: FastAPI, router: Router, directory: EmbeddedDirectory, access: AccessConfig
) -> None:
    @app.post(REGISTER_PATH, include_in_schema=False)
    async def register(request: Request) -> Response:
        if not 0 < int(request.headers.get("content-length", 0)) <= MAX_REGISTRATION_BYTES:
            raise Refused(
                413, f"A registration has a stated length of at most {MAX_REGISTRATION_BYTES} bytes."
            )
        body = await request.body()
        if problem := access.check(body, request.headers.get(SIGNATURE_HEADER, "")):
            raise Refused(403, problem)
        is_near = request.client is not None and is_loopback(request.client.host)
        if not (access.cluster_secret or is_near or access.allow_unauthenticated_cluster):
            raise Refused(
                403,
                "workers on other hosts need a cluster secret: give the router and its workers the same "
                "PDSERVE_CLUSTER_SECRET, or --allow-unauthenticated-cluster",
            )
        try:
            info = msgspec.json.decode(body, type=WorkerInfo)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise Refused(
                400, f"This is not a registration of protocol {PROTOCOL_VERSION}: {error}."
            ) from None
        if info.protocol != PROTOCOL_VERSION:
            raise Refused(
                409, f"protocol version is {PROTOCOL_VERSION} on the router but {info.protocol} here"
            )
        directory.renew(info)
        if info.id not in router.dispatcher.workers:
            router.tick()
        worker = router.dispatcher.workers[info.id]
        if worker.state in ("refused", "unresponsive"):
            raise Refused(409, worker.problem or worker.state)
        return _json({"status": "ok"})
