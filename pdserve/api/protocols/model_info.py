"""The routes that describe the served model."""

from typing import Any

from fastapi import Request, Response

from pdserve.api.http.access import tenant_of
from pdserve.api.routes import ApiProtocol, FrontEnd, front_end, json_response
from pdserve.common.errors import Refused

MODEL_INFO = ("model_path", "tokenizer_path", "model_type", "architectures", "vocab_size", "context_length")
PROTOCOL = ApiProtocol()


def _listing(front: FrontEnd) -> dict[str, Any]:
    return {
        "id": front.backend.card.name,
        "object": "model",
        "created": front.created,
        "owned_by": "pdserve",
        "root": front.backend.card.model_path,
        "max_model_len": front.backend.longest_request,
    }


@PROTOCOL.route("GET", "/v1/models")
async def models(request: Request) -> Response:
    """The served model, in a list."""
    listing, tenant = _listing(front_end(request)), tenant_of(request)
    return json_response(
        {"object": "list", "data": [listing] if not tenant or tenant.may_use(listing["id"]) else []}
    )


@PROTOCOL.route("GET", "/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    """The served model, by name."""
    front = front_end(request)
    if name != front.backend.card.name:
        raise Refused(404, f"The model served here is {front.backend.card.name}.", "model")
    return json_response(_listing(front))


@PROTOCOL.route("GET", "/get_model_info")
@PROTOCOL.route("GET", "/model_info")
async def model_info(request: Request) -> Response:
    """Where the model came from, and its architecture."""
    card = front_end(request).backend.card
    named = {field: getattr(card, field) for field in MODEL_INFO}
    return json_response({**named, "served_model_name": card.name, "is_generation": True})


@PROTOCOL.route("GET", "/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The special tokens and the chat template."""
    front = front_end(request)
    card = front.backend.card
    if card.tokenizer_json is None:
        raise Refused(404, "This model is served without a tokenizer.")
    template = (await front.model.get()).templates.source(with_tools=False) or None
    sizes = {"model_max_length": front.backend.longest_request, "vocab_size": card.vocab_size}
    return json_response({**card.special_tokens, "chat_template": template, **sizes})
