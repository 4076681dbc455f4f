"""SGLang's routes for reinforcement learning: updating weights in place, pausing, and releasing memory."""

import asyncio
import re
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from msgspec import Meta, Struct

from pdserve.api.http.access import require_admin
from pdserve.api.reply import error_body
from pdserve.api.routes import json_response
from pdserve.api.schemas.requests import Label
from pdserve.common.config.model import VERSION_PATTERN
from pdserve.common.errors import Refused
from pdserve.common.messages import Update
from pdserve.common.updates import MAX_TENSORS, FromDisk, FromTrainer, JoinGroup, MemoryTag, TensorInfo
from pdserve.router.fleet.updating import Steps, Updater
from pdserve.router.fleet.version import ModelVersion
from pdserve.router.server.control import read_body
from pdserve.router.server.service import Router

T = TypeVar("T")

MAX_LIST_BYTES = 32 << 20  # of a broadcast's names, dtypes and shapes
DEFAULT_GROUP = "weight_update_group"

Text = Annotated[str, Meta(min_length=1, max_length=512)]
Size = Annotated[int, Meta(ge=0, lt=1 << 31)]


class _ForVersion(Struct, kw_only=True):
    model: Label | None = None  # NAME or NAME@VERSION


class _Update(_ForVersion, kw_only=True):
    """SGLang's `flush_cache` and the like are read and ignored: old KV is always dropped."""

    weight_version: str | Size | None = None
    abort_all_requests: bool | None = None


class _DiskRequest(_Update):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors", "dummy"] | None = None
    keep_pause: bool | None = None


class _BroadcastRequest(_Update):
    names: Annotated[list[Text], Meta(min_length=1, max_length=MAX_TENSORS)]
    dtypes: list[Text]
    shapes: list[Annotated[tuple[Size, ...], Meta(max_length=8)]]
    group_name: Text = DEFAULT_GROUP
    load_format: Literal["flattened_bucket"] | None = None


class _LabelRequest(_ForVersion):
    new_version: str | Size
    abort_all_requests: bool = True


class _GroupRequest(_ForVersion):
    group_name: Text = DEFAULT_GROUP


class _JoinRequest(_ForVersion):
    master_address: Text
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1)]
    world_size: Annotated[int, Meta(ge=2, le=1 << 16)]
    group_name: Text = DEFAULT_GROUP
    backend: Literal["nccl", "gloo"] = "nccl"


class _PauseRequest(_ForVersion):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class _MemoryRequest(_ForVersion):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] | None = None  # graphs are small, and stay

    @property
    def chosen(self) -> frozenset[MemoryTag]:
        return frozenset(tag for tag in get_args(MemoryTag) if not self.tags or tag in self.tags)


def add_weights_routes(app: FastAPI, router: Router) -> None:
    routes = APIRouter(dependencies=[Depends(require_admin)])
    running: set[asyncio.Task[Any]] = set()

    async def follow(steps: Steps[T]) -> T:
        try:
            workers, step, seconds = next(steps)
            while True:
                answers = await router.questions.ask(workers, Update(0, step), seconds)
                workers, step, seconds = steps.send(answers)
        except StopIteration as end:
            result: T = end.value
            return result

    async def run(version: ModelVersion, operation: Callable[[Updater], Steps[T]]) -> T:
        """To its end, even if the caller leaves: workers would otherwise stay held."""
        updater = Updater(version.dispatcher, version.label, secrets.token_hex(8))
        running.add(task := asyncio.create_task(follow(operation(updater))))
        task.add_done_callback(running.discard)
        return await asyncio.shield(task)

    async def update(
        model: str | None, source: FromDisk | FromTrainer | None, label: str | int | None, *flags: bool
    ) -> dict[str, Any]:
        name, field = None if label is None else str(label), "weight_version" if source else "new_version"
        if name is not None and not re.match(VERSION_PATTERN, name):
            message = f"`{field}` takes up to 64 letters, digits and the marks ._-: write one like step-40."
            raise Refused(400, message, field)
        version = router.fleet.version_to_change(model, name)
        waiting = await run(version, lambda updater: updater.update(source, name, *flags))
        message = f"The weights are updated, and their version is {version.name}."
        return {"message": message, "weight_version": version.name, "num_paused_requests": waiting}

    def with_success(path: str) -> Callable[[Callable[[Request], Any]], None]:
        """These routes answer with SGLang's `success` and `message`, also when they fail."""

        def add(handler: Callable[[Request], Any]) -> None:
            async def answer(request: Request) -> Response:
                try:
                    return json_response({"success": True, **await handler(request)})
                except Refused as refused:
                    body = {"success": False, "message": refused.message}
                    body |= error_body(refused.status, refused.message, refused.param)
                    return Response(msgspec.json.encode(body), refused.status, media_type="application/json")

            routes.post(path, name=handler.__name__, description=handler.__doc__)(answer)

        return add

    @with_success("/update_weights_from_disk")
    async def update_weights_from_disk(request: Request) -> dict[str, Any]:
        """Load the checkpoint at `model_path` on every worker, in place."""
        body = await read_body(request, _DiskRequest)
        source, flags = (
            FromDisk(body.model_path, body.load_format == "dummy"),
            (body.abort_all_requests, body.keep_pause),
        )
        return await update(body.model, source, body.weight_version, *map(bool, flags))

    @with_success("/update_weights_from_distributed")
    async def update_weights_from_distributed(request: Request) -> dict[str, Any]:
        """Have every worker receive the tensors that the trainer broadcasts."""
        body = await read_body(request, _BroadcastRequest, MAX_LIST_BYTES)
        if not len(body.names) == len(body.dtypes) == len(body.shapes):
            raise Refused(400, "`names`, `dtypes` and `shapes` must be equally long.", "names")
        tensors = list(map(TensorInfo, body.names, body.dtypes, body.shapes))
        source = FromTrainer(body.group_name, tensors, is_flattened=body.load_format is not None)
        return await update(body.model, source, body.weight_version, bool(body.abort_all_requests))

    @with_success("/update_weights_from_tensor")
    async def update_weights_from_tensor(request: Request) -> dict[str, Any]:
        """Always refused: its body is a pickle."""
        raise Refused(
            400,
            "This route takes a pickle, which can run code, so it is not offered: use "
            "/update_weights_from_distributed, or /update_weights_from_disk with a folder in /dev/shm.",
        )

    @with_success("/update_weight_version")
    async def update_weight_version(request: Request) -> dict[str, Any]:
        """Give the present weights the label `new_version`."""
        body = await read_body(request, _LabelRequest)
        reply = await update(body.model, None, body.new_version, body.abort_all_requests)
        return {"message": reply["message"], "new_version": reply["weight_version"]}

    @with_success("/init_weights_update_group")
    async def init_weights_update_group(request: Request) -> dict[str, Any]:
        """Have every rank of every worker join a trainer's process group, numbered from `rank_offset`."""
        body = await read_body(request, _JoinRequest)
        join = JoinGroup(
            body.group_name, body.master_address, body.master_port, body.world_size, body.backend, {}
        )
        version = router.fleet.version_to_change(body.model)
        first_ranks = await run(version, lambda updater: updater.join_group(join, body.rank_offset))
        return {"message": "The workers have joined the group.", "first_ranks": first_ranks}

    @with_success("/destroy_weights_update_group")
    async def destroy_weights_update_group(request: Request) -> dict[str, Any]:
        """Have every worker leave a trainer's process group."""
        body = await read_body(request, _GroupRequest)
        await run(router.fleet.version_to_change(body.model), lambda each: each.leave_group(body.group_name))
        return {"message": "The workers have left the group."}

    @routes.get("/get_weight_version")
    async def get_weight_version(model: str | None = None) -> Response:
        """The label of the present weights, and how many ranks a trainer's group needs for the workers."""
        version = router.fleet.version_to_change(model)
        infos = (worker.info for worker in version.membership.reachable)
        return json_response(
            {"weight_version": version.name, "ranks": sum(i.tp_size * i.pp_size for i in infos)}
        )

    @routes.post("/pause_generation")
    async def pause_generation(request: Request) -> Response:
        """Stop computing. `mode` says what becomes of open requests. New ones wait."""
        body = await read_body(request, _PauseRequest)
        await run(router.fleet.version_to_change(body.model), lambda updater: updater.pause(body.mode))
        return json_response({"status": "ok", "message": "Generation is paused."})

    @routes.post("/continue_generation")
    async def continue_generation(request: Request) -> Response:
        """End a pause."""
        body = await read_body(request, _ForVersion)
        await run(router.fleet.version_to_change(body.model), Updater.resume_generation)
        return json_response({"status": "ok", "message": "Generation continues."})

    @routes.get("/release_memory_occupation")
    @routes.post("/release_memory_occupation")
    async def release_memory_occupation(request: Request) -> Response:
        """Give back the memory of the `tags`: weights, kv_cache, or by default both. Requests wait."""
        body = await read_body(request, _MemoryRequest)
        await run(router.fleet.version_to_change(body.model), lambda updater: updater.release(body.chosen))
        return json_response({"status": "ok"})

    @routes.get("/resume_memory_occupation")
    @routes.post("/resume_memory_occupation")
    async def resume_memory_occupation(request: Request) -> Response:
        """Take that memory again."""
        body = await read_body(request, _MemoryRequest)
        version = router.fleet.version_to_change(body.model)
        lacking = await run(version, lambda updater: updater.resume_memory(body.chosen))
        return json_response({"status": "ok"} | ({"message": lacking} if lacking else {}))

    app.include_router(routes)
