"""From a reply's events to Anthropic's message, stream and errors."""

import msgspec
from pydantic_core import from_json

from pdserve.api.output.events import ArgumentsDelta, CallStart, ReasoningDelta, ReplyEnd, TextDelta
from pdserve.api.output.sample import OutputSample
from pdserve.api.protocols.anthropic.decoder import CALL_ID_PREFIX
from pdserve.api.protocols.anthropic.schemas import (
    AnthropicError,
    AnthropicErrorDetail,
    AnthropicReply,
    AnthropicText,
    AnthropicThought,
    AnthropicToolUse,
    AnthropicUsage,
    MessagesRequest,
    ReplyBlock,
    StopReason,
    ThinkingTokens,
)
from pdserve.api.protocols.anthropic.signatures import sign
from pdserve.api.reply import SLOT, HttpReply, named_event
from pdserve.api.schemas.requests import JsonObject
from pdserve.common.errors import Refused
from pdserve.common.request import Failure

ABORTED = 499  # no `stop_reason` says so, and clients do not retry this status
PING_TOKENS = 16  # while text is withheld, a ping after this many tokens keeps the connection from idling
# Anthropic's tool runner asks the server to keep the history. On this answer it sends the history itself.
NO_THREADS = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    ABORTED: "api_error",
    529: "overloaded_error",
}


def anthropic_error(refused: Refused) -> tuple[int, object]:
    status = 529 if refused.status == 503 else refused.status
    kind = ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    details = NO_THREADS if refused.param == "thread" else None
    return status, AnthropicError(AnthropicErrorDetail(kind, refused.message, details))


def _event(name: str, **fields: object) -> bytes:
    return named_event(name, {"type": name, **fields})


def _tool_input(arguments: str, was_cut: bool) -> JsonObject:
    """It must be an object. Malformed arguments are wrapped in one, as Anthropic advises, and so not lost."""
    try:
        value = from_json(
            arguments.strip() or "{}",
            allow_inf_nan=False,
            allow_partial="trailing-strings" if was_cut else False,
        )
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}


class MessagesReply(HttpReply):
    """A reply that is not streamed is built by the same code as a stream, so that the two always agree."""

    def __init__(self, body: MessagesRequest, sample: OutputSample, request_id: str, model: str) -> None:
        super().__init__([sample], bool(body.stream))
        self.id = f"msg_{request_id}"
        self._model = model
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._eager_tools = {tool.name for tool in body.tools or () if tool.eager_input_streaming}
        self._has_started = False
        self._blocks: list[ReplyBlock] = []
        self._open_kind: type | None = None  # of the deltas that the last block takes
        self._texts: list[str] = []  # of that block
        self._frame: list[bytes] | None = None  # around each of its deltas; None if they are withheld
        self._encode = msgspec.json.Encoder().encode

    def full_body(self) -> object:
        self.token_event(self.samples[0], "")
        return self._message(*self._stop())

    def token_event(self, sample: OutputSample, text: str) -> bytes:
        data = b""
        if not self._has_started:  # not sooner, because only the first token tells what was cached
            self._has_started = True
            data = _event("message_start", message=self._message(None, None))
        for event in sample.take_events():
            if isinstance(event, ReplyEnd):
                data += self._close(
                    was_cut=event.reason in ("length", "abort") or event.stop_string is not None
                )
            elif isinstance(event, CallStart):
                call = AnthropicToolUse(CALL_ID_PREFIX + event.id, event.name, {})
                data += self._open(call, ArgumentsDelta, event.name in self._eager_tools)
            else:
                if type(event) is not self._open_kind:
                    if isinstance(event, TextDelta):
                        data += self._open(AnthropicText(""), TextDelta, True)
                    else:
                        data += self._open(AnthropicThought("", ""), ReasoningDelta, not self._omits_thinking)
                self._texts.append(event.text)
                if (frame := self._frame) is not None:
                    data += frame[0] + self._encode(event.text) + frame[1]
        return data or (b"" if len(sample.tokens) % PING_TOKENS else _event("ping"))

    async def before_end(self) -> None:
        if self.samples[0].finish == "abort":
            raise Refused(ABORTED, "The request was aborted.")

    def closing_events(self) -> bytes:
        reason, sequence = self._stop()
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        return _event("message_delta", delta=delta, usage=self._usage()) + _event("message_stop")

    def failure_event(self, sample: OutputSample, failure: Failure) -> bytes:
        return named_event("error", anthropic_error(Refused(failure.status, failure.message))[1])

    def _open(self, block: ReplyBlock, kind: type, is_streamed: bool) -> bytes:
        data = self._close(was_cut=False)
        data += _event("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        self._open_kind, self._texts = kind, []
        self._frame = self._text_delta(SLOT).split(b"\0") if is_streamed else None
        return data

    def _close(self, was_cut: bool) -> bytes:
        if self._open_kind is None:
            return b""
        block, text, data = self._blocks[-1], "".join(self._texts), b""
        if isinstance(block, AnthropicText):
            block.text = text
        elif isinstance(block, AnthropicThought):
            block.thinking = "" if self._omits_thinking else text
            block.signature = sign(text, self._omits_thinking)
            data = self._delta("signature_delta", signature=block.signature)
        else:
            # Clients raise on a delta that is not JSON, so arguments are sent only once they are complete.
            block.input = _tool_input(text, was_cut)
            if self._frame is None:
                data = self._text_delta(self._encode(block.input).decode())
        self._open_kind = None
        return data + _event("content_block_stop", index=len(self._blocks) - 1)

    def _text_delta(self, text: str | msgspec.Raw) -> bytes:
        if self._open_kind is TextDelta:
            return self._delta("text_delta", text=text)
        if self._open_kind is ReasoningDelta:
            return self._delta("thinking_delta", thinking=text)
        return self._delta("input_json_delta", partial_json=text)

    def _delta(self, kind: str, **fields: object) -> bytes:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **fields})

    def _stop(self) -> tuple[StopReason, str | None]:
        end = self.samples[0].end()
        if end.reason == "length":
            is_full = end.completion_tokens < (self._max_tokens or 0)
            return "model_context_window_exceeded" if is_full else "max_tokens", None
        if end.stop_string is not None and end.reason != "tool_calls":
            return "stop_sequence", end.stop_string
        has_calls = any(isinstance(block, AnthropicToolUse) for block in self._blocks)
        return "tool_use" if has_calls else "end_turn", None

    def _message(self, reason: StopReason | None, sequence: str | None) -> AnthropicReply:
        return AnthropicReply(self.id, self._model, self._blocks, self._usage(), reason, sequence)

    def _usage(self) -> AnthropicUsage:
        sample = self.samples[0]
        cached, thinking = sample.report.cached_tokens, ThinkingTokens(sample.reasoning_tokens)
        return AnthropicUsage(len(sample.job.prompt) - cached, cached, len(sample.tokens), thinking)
