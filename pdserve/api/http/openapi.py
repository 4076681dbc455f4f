"""The OpenAPI page. Bodies are described by the types that their protocols declare."""

from collections.abc import Sequence
from typing import Any

import msgspec

from pdserve.api.protocols.pooling.schemas import PoolingOptions
from pdserve.api.routes import ApiProtocol
from pdserve.api.schemas import requests
from pdserve.api.schemas.replies import Error
from pdserve.api.schemas.unsupported import UNSUPPORTED

NOT_JSON = {"/metrics": "text/plain", "/dashboard": "text/html"}


def describe_bodies(page: dict[str, Any], protocols: Sequence[ApiProtocol]) -> dict[str, Any]:
    """Add to FastAPI's page what it cannot see: the bodies, the errors and the key."""
    routes = [(route, protocol.error_type) for protocol in protocols for route in protocol.routes]
    kinds = [Error, *(kind for route, error in routes for kind in (route.body, route.reply, error) if kind)]
    described, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {"application/json": {"schema": s}} for kind, s in zip(kinds, described, strict=True)}
    _hide_refused_fields(components)
    shared = page.setdefault("components", {})
    shared.setdefault("schemas", {}).update(components)
    shared["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    page["security"] = [{}, {"key": []}]
    for operations in page["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {
                "description": "Refused or failed",
                "content": content[Error],
            }
    for path in NOT_JSON.keys() & page["paths"].keys():
        page["paths"][path]["get"]["responses"]["200"]["content"] = {NOT_JSON[path]: {}}
    streamed = {route.path for protocol in protocols if protocol.streams for route in protocol.routes}
    for route, error in routes:
        operation = page["paths"][route.path.replace(":path}", "}")][route.method.lower()]
        responses = operation["responses"]
        responses["default"]["content"] = content[error]
        if route.reply:
            responses["200"]["content"] = dict(content[route.reply])
        if route.body:
            operation["requestBody"] = {"required": True, "content": content[route.body]}
            if route.generates and route.path in streamed:
                responses["200"]["content"]["text/event-stream"] = {}
    return page


def _hide_refused_fields(components: dict[str, Any]) -> None:
    for component in components.values():
        properties = component.get("properties", {})
        if UNSUPPORTED.keys() <= properties.keys():
            for name in UNSUPPORTED:
                if properties[name].keys() <= {"default"}:  # a body that serves the field gives it a type
                    del properties[name]
        if PoolingOptions.refused.keys() <= properties.keys():
            for name in PoolingOptions.refused:
                del properties[name]
    for name in requests.MISPLACED:
        del components["GenerateRequest"]["properties"][name]
    for name in requests.UNSUPPORTED_IN_MESSAGES:
        components["ChatMessage"]["properties"].pop(name, None)
    del components["ChatRequest"]["properties"]["input_ids"]
    del components["SamplingParams"]["properties"]["response_format"]
