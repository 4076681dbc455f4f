"""The routes that load, unload and list adapters, under SGLang's paths and vLLM's."""

import asyncio
import logging
import re
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from msgspec import Struct

from pdserve.api.http.access import require_admin
from pdserve.api.routes import json_response
from pdserve.api.schemas.requests import Label
from pdserve.common.adapters import NAME_PATTERN, NAME_RULE, AdapterPath
from pdserve.common.errors import Refused
from pdserve.common.messages import AdapterRead, PublishAdapters, ReadAdapter
from pdserve.router.adapters.catalog import ModelAdapters
from pdserve.router.server.control import read_body
from pdserve.router.server.service import Router
from pdserve.router.workers.state import Worker

log = logging.getLogger(__name__)

READ_SECONDS = 600.0  # it may be a download
PUBLISH_SECONDS = 60.0


class UnloadRequest(Struct, kw_only=True):
    lora_name: Label
    model: Label | None = None


class LoadRequest(UnloadRequest, kw_only=True):
    lora_path: AdapterPath
    load_inplace: bool | None = None  # a name that is loaded may get other contents


def _ready(adapters: ModelAdapters, label: str | None = None) -> list[Worker]:
    versions = [each for each in adapters.model.versions.values() if label in (None, each.label)]
    if not (workers := [worker for each in versions for worker in each.membership.ready]):
        raise Refused(503, "The adapters are kept by the model's workers, and none is ready.")
    return workers


def _done(adapters: ModelAdapters) -> Response:
    paths = {name: entry.path for loaded in adapters.loaded.values() for name, entry in loaded.items()}
    return json_response({"success": True, "error_message": "", "loaded_adapters": paths})


def _describe(adapters: ModelAdapters) -> list[dict[str, Any]]:
    def state(worker: Worker, digest: bytes) -> str:
        if worker.status and digest in worker.status.adapters_on_device:
            return "on the device"
        return "in host memory" if worker.holds(digest) else adapters.problem(worker, digest) or "loading"

    return [
        {
            "name": name,
            "model": adapters.model.name,
            "weight_version": version.name,
            "path": entry.path,
            "digest": entry.digest.hex(),
            "workers": {worker.id: state(worker, entry.digest) for worker in version.membership.ready},
        }
        for version, loaded in adapters.loaded.items()
        for name, entry in loaded.items()
    ]


class _Changes:
    """A load has two steps, so that a name appears only if every worker has read the same, usable adapter."""

    def __init__(self, router: Router) -> None:
        self._router, self._names = router, router.adapters
        self._lock = asyncio.Lock()

    async def load(self, body: LoadRequest) -> Response:
        name = body.lora_name
        if not re.match(NAME_PATTERN, name):
            raise Refused(400, f"`lora_name` takes {NAME_RULE}.", "lora_name")
        model, label = self._router.fleet.find(body.model)
        adapters = self._names.of(model)
        async with self._lock:
            for other in self._names.models:
                is_model = {name, name.rpartition("@")[0]}.intersection(other.model.names)  # or a version
                if is_model or (other is not adapters and name in other.names):
                    raise Refused(
                        409, f"{name} is another model's or adapter's name: choose another.", "lora_name"
                    )
            digest = await self._read(_ready(adapters, label), body)
            if not body.load_inplace and any(
                each.get(name, digest) != digest for each in adapters.digests.values()
            ):
                message = f"Another adapter is loaded as {name}: unload it, or give `load_inplace: true`."
                raise Refused(409, message, "lora_name")
            await self._publish(adapters, name, body.lora_path, digest)
        log.info("the adapter %s of %s is loaded, from %s", name, model.name, body.lora_path)
        return _done(adapters)

    async def unload(self, body: UnloadRequest) -> Response:
        name = body.lora_name
        among = [self._names.of(self._router.fleet.find(body.model)[0])] if body.model else self._names.models
        if not (owners := [each for each in among if name in each.names]):
            raise Refused(
                404, f"No adapter {name!r} is loaded. /lora_adapters lists those that are.", "lora_name"
            )
        if len(owners) > 1:
            raise Refused(400, f"Several models have an adapter {name}: give one as `model`.", "model")
        await self._publish(owners[0], name, "", b"")
        log.info("the adapter %s of %s is unloaded", name, owners[0].model.name)
        return _done(owners[0])

    async def _read(self, workers: list[Worker], body: LoadRequest) -> bytes:
        if lacking := [worker.id for worker in workers if not worker.adapters]:
            raise Refused(400, f"Adapters are off on {', '.join(lacking)}: start workers with --enable-lora.")
        question = ReadAdapter(0, body.lora_name, body.lora_path)
        answers = await self._router.questions.ask([worker.id for worker in workers], question, READ_SECONDS)
        # A worker that has left or is stuck gets the adapter as a new worker would.
        reads = {id: answer for id, answer in answers.items() if isinstance(answer, AdapterRead)}
        for id, answer in (reads or answers).items():
            if answer.error:
                message = f"The adapter {body.lora_name} cannot be served by {id}: {answer.error}."
                raise Refused(400 if reads else 503, message, "lora_path")
        if len(digests := {answer.digest for answer in reads.values()}) > 1:
            raise Refused(
                409, "The workers found different files there: give each the same copy.", "lora_path"
            )
        return digests.pop()

    async def _publish(self, adapters: ModelAdapters, name: str, path: str, digest: bytes) -> None:
        workers = [worker.id for worker in _ready(adapters) if worker.adapters]
        entry = adapters.change(name, path, digest, self._router.fleet.name)
        answers = await self._router.questions.ask(workers, PublishAdapters(0, entry), PUBLISH_SECONDS)
        if all(answer.error for answer in answers.values()):
            raise Refused(503, "No worker confirmed the change, so other routers may lack it: try again.")


def add_adapter_routes(app: FastAPI, router: Router) -> None:
    changes, admin = _Changes(router), [Depends(require_admin)]

    @app.post("/v1/load_lora_adapter", dependencies=admin)
    @app.post("/load_lora_adapter", dependencies=admin)
    async def load_lora_adapter(request: Request) -> Response:
        """Serve the adapter in `lora_path` as `lora_name`, on every worker and through every router."""
        return await changes.load(await read_body(request, LoadRequest))

    @app.post("/v1/unload_lora_adapter", dependencies=admin)
    @app.post("/unload_lora_adapter", dependencies=admin)
    async def unload_lora_adapter(request: Request) -> Response:
        """Stop serving the adapter `lora_name`. Requests that have it finish with it."""
        return await changes.unload(await read_body(request, UnloadRequest))

    @app.get("/lora_adapters", dependencies=admin)
    async def lora_adapters() -> Response:
        """Each adapter, and where each worker has it or why it does not."""
        return json_response([row for each in router.adapters.models for row in _describe(each)])
