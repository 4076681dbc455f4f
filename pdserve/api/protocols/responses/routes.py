"""/v1/responses: creating a response, and reading and deleting stored ones."""

import asyncio
from functools import partial
from itertools import islice
from typing import Annotated, Literal

import msgspec
from fastapi import Query, Request, Response

from pdserve.api.http.access import owned
from pdserve.api.prompting.jobs import JobPlanner
from pdserve.api.protocols.responses.decode import refuse_unserved
from pdserve.api.protocols.responses.history import ResponseHistory, not_stored
from pdserve.api.protocols.responses.reply import ResponsesReply
from pdserve.api.protocols.responses.schemas import (
    ConversationItem,
    DeletedResponse,
    ItemPage,
    ResponseObject,
    ResponsesRequest,
)
from pdserve.api.protocols.responses.store import TenantStore
from pdserve.api.routes import ApiProtocol, front_end, json_response
from pdserve.common.errors import Refused

PROTOCOL = ApiProtocol()
_OUR_NAMES = {"messages": "input", "prompt": "input", "max_tokens": "max_output_tokens"}


def _store(request: Request) -> TenantStore:
    return TenantStore(request.app.state.response_store, partial(owned, request))


def _plan(history: ResponseHistory, body: ResponsesRequest, planner: JobPlanner) -> ResponsesReply:
    refuse_unserved(body)
    try:
        return ResponsesReply(body, planner, history)
    except Refused as refused:
        param = _OUR_NAMES.get(refused.param or "", refused.param)
        message = refused.message.replace("max_tokens is", "max_output_tokens is")
        raise Refused(refused.status, message, param) from None


@PROTOCOL.route("POST", "/v1/responses", ResponsesRequest, ResponseObject, generates=True)
async def create_response(request: Request) -> Response:
    """Write the next items of a conversation."""
    front = front_end(request)
    history = ResponseHistory(_store(request), front.config.max_request_bytes)
    reply = await front.handle(request, ResponsesRequest, partial(_plan, history), history.load)
    return front.respond(request, reply)


@PROTOCOL.route("GET", "/v1/responses/{response_id}", reply=ResponseObject)
async def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    """A stored response."""
    if stream:
        raise Refused(400, "`stream` is not supported for a stored response.", "stream")
    if (body := await _store(request).call("body", response_id)) is None:
        raise not_stored(_store(request), "response", response_id, "response_id")
    return Response(body, media_type="application/json")


@PROTOCOL.route("DELETE", "/v1/responses/{response_id}", reply=DeletedResponse)
async def delete_response(request: Request, response_id: str) -> Response:
    """Delete a stored response. Responses that continued it keep their copy of the conversation."""
    if not await _store(request).call("delete", response_id):
        raise not_stored(_store(request), "response", response_id, "response_id")
    return json_response(DeletedResponse(response_id, "response.deleted", True))


@PROTOCOL.route("GET", "/v1/responses/{response_id}/input_items", reply=ItemPage)
async def input_items(
    request: Request,
    response_id: str,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str = "",
) -> Response:
    """The items that a stored response was made from, with those of earlier turns."""
    if (encoded := await _store(request).call("conversation", response_id, False)) is None:
        raise not_stored(_store(request), "response", response_id, "response_id")
    return await asyncio.to_thread(_page, encoded if order == "asc" else encoded[::-1], limit, after)


def _page(encoded: list[bytes], limit: int, after: str) -> Response:
    items = (msgspec.json.decode(data, type=ConversationItem) for data in encoded)
    if after and not any(item.id == after for item in items):  # this skips the items up to that one
        raise Refused(400, f"This response has no input item {after[:100]!r}.", "after")
    page = list(islice(items, limit))
    first, last = (page[0].id, page[-1].id) if page else ("", "")
    return json_response(ItemPage("list", page, first or "", last or "", next(items, None) is not None))
