"""SGLang's routes that abort requests and run the profiler, and ours that divide traffic."""

from typing import Annotated, Any, Literal, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from msgspec import Meta, Struct

from pdserve.api.http.access import for_admin, is_admin, owned, require_admin
from pdserve.api.routes import json_response
from pdserve.api.schemas.requests import Label, parse
from pdserve.common.config.model import VERSION_PATTERN
from pdserve.common.errors import Refused
from pdserve.common.messages import Profiled, StartProfile, StopProfile
from pdserve.router.fleet.model import ServedModel
from pdserve.router.server.service import Router

T = TypeVar("T")

MAX_BODY_BYTES = 16 << 10
PROFILER_SECONDS = 120.0
UNSUPPORTED = ("start_step", "with_stack", "profile_by_stage", "profile_stages", "merge_profiles")

FileName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,63}\Z")]


class AbortRequest(Struct):
    rid: Label | None = None
    abort_all: bool | None = None


class TrafficRequest(Struct, forbid_unknown_fields=True):
    shares: Annotated[
        dict[Annotated[str, Meta(pattern=VERSION_PATTERN)], Annotated[float, Meta(ge=0, le=1e9)]],
        Meta(max_length=64),
    ]
    model: Label | None = None


class ProfileRequest(Struct):
    output_dir: Annotated[str, Meta(max_length=512)] | None = None
    num_steps: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    activities: Annotated[list[Literal["CPU", "GPU"]], Meta(min_length=1)] | None = None
    record_shapes: bool | None = None
    profile_prefix: FileName | None = None
    profile_id: FileName | None = None
    start_step: Any = None
    with_stack: Any = None
    profile_by_stage: Any = None
    profile_stages: Any = None
    merge_profiles: Any = None


async def read_body(request: Request, kind: type[T], limit: int = MAX_BODY_BYTES) -> T:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise Refused(413, f"The body is larger than the limit of {limit} bytes.")
    return parse(data or b"{}", kind)


def _traces(answers: dict[str, Profiled], verb: str) -> Response:
    traces = {worker: answer.path for worker, answer in answers.items() if not answer.error}
    if errors := [f"{worker}: {answer.error}" for worker, answer in answers.items() if answer.error]:
        others = f" It did {verb} on {', '.join(traces)}." if traces else ""
        raise Refused(409, f"The profiler did not {verb} on {'; '.join(errors)}.{others}")
    return json_response({"status": "ok", "traces": traces})


def _traffic(model: ServedModel) -> dict[str, Any]:
    weights = model.weights()
    versions = {
        label: {
            "weight_version": version.name,
            "ready_workers": len(version.membership.ready),
            "requests": len(version.dispatcher.requests),
            "traffic": weights[version] / sum(weights.values()) if version in weights else 0,
            "problem": version.obstacle,
        }
        for label, version in model.versions.items()
    }
    return {
        "model": model.name,
        "shares": model.traffic.by_version if model.traffic else {},
        "versions": versions,
    }


def add_control_routes(app: FastAPI, router: Router) -> None:
    @app.get("/traffic", dependencies=[Depends(require_admin)])
    async def traffic() -> Response:
        """Each model's versions, and the part of its new requests that each gets now."""
        return json_response([_traffic(model) for model in router.fleet.models])

    @app.post("/traffic", dependencies=[Depends(require_admin)])
    async def set_traffic(request: Request) -> Response:
        """Set the `shares` of a model's versions, for every router. `{}` lets traffic follow the workers."""
        body = await read_body(request, TrafficRequest)
        model, _ = router.fleet.find(body.model)
        model.set_traffic(body.shares, router.fleet.name)
        return json_response(_traffic(model))

    @app.post("/abort_request")
    async def abort_request(request: Request) -> Response:
        """End the request whose reply id or X-Request-Id is `rid`; or with the admin key, `abort_all`."""
        body = await read_body(request, AbortRequest)
        if body.abort_all:
            await require_admin(request)
            router.abort(None)
        elif body.rid:
            router.abort(for_admin(body.rid) if is_admin(request) else owned(request, body.rid))
        else:
            raise Refused(400, "Give `rid`, or `abort_all: true`.", "rid")
        return json_response({"status": "ok"})

    @app.get("/start_profile", dependencies=[Depends(require_admin)])
    @app.post("/start_profile", dependencies=[Depends(require_admin)])
    async def start_profile(request: Request) -> Response:
        """Start torch's profiler on every worker. Each writes a trace under its --torch-profiler-dir."""
        body = await read_body(request, ProfileRequest)
        for name in UNSUPPORTED:
            if getattr(body, name):
                raise Refused(400, f"`{name}` is not supported.", name)
        activities = body.activities or ["CPU", "GPU"]
        start = StartProfile(
            number=0,
            output_dir=body.output_dir or "",
            prefix="-".join(filter(None, [body.profile_prefix, body.profile_id])),
            num_steps=body.num_steps,
            cpu="CPU" in activities,
            gpu="GPU" in activities,
            record_shapes=bool(body.record_shapes),
        )
        router.check_ready()
        return _traces(await router.ask_workers(start, PROFILER_SECONDS, "started its profiler"), "start")

    @app.get("/stop_profile", dependencies=[Depends(require_admin)])
    @app.post("/stop_profile", dependencies=[Depends(require_admin)])
    async def stop_profile() -> Response:
        """Stop the profiler, and answer once every worker has written its trace."""
        router.check_ready()
        return _traces(await router.ask_workers(StopProfile(0), PROFILER_SECONDS, "wrote its trace"), "stop")
