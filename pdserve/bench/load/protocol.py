"""Request bodies and streamed replies of the three endpoints."""

from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

from pdserve.bench.results.format import Record
from pdserve.bench.results.summary import TokenClock
from pdserve.common.request import Timings

PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions", "generate": "/generate"}
MAX_EVENT_BYTES = 64 << 20
FAILED_FINISHES = ("abort", "error")

Prompt = str | list[int] | list[dict[str, str]]


class BadReply(Exception):
    """The server reported a failure, or sent something that is not a stream of tokens."""


def request_body(endpoint: str, model: str | None, prompt: Prompt, output_len: int) -> dict[str, Any]:
    sampling = {"temperature": 0.0, "ignore_eos": True}
    if endpoint == "generate":
        return {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {**sampling, "max_new_tokens": output_len},
            "stream": True,
        }
    return {
        "model": model,
        "messages" if endpoint == "chat" else "prompt": prompt,
        "max_tokens": output_len,
        "stream": True,
        "stream_options": {"include_usage": True},
        **sampling,
    }


def merged(body: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    result = dict(body)
    for name, value in extra.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict) and isinstance(result.get(name), dict):
            result[name] = merged(result[name], value)
        else:
            result[name] = value
    return result


def error_text(body: object) -> str:
    """The message inside any of the usual shapes of error."""
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return " ".join(str(body).split())[:300]


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Struct, gc=False):
    """OpenAI's `usage`, and /generate's `meta_info`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    finish_reason: Any = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    meta_info: _Usage | None = None
    error: Any = None
    # Cumulative on /generate, so only the last of each is parsed.
    text: msgspec.Raw = msgspec.Raw(b"null")
    output_ids: msgspec.Raw = msgspec.Raw(b"null")
    timings: msgspec.Raw = msgspec.Raw(b"null")


class StreamedReply:
    """Reads one stream of server-sent events, and decides which of them carried tokens.

    An event without text may be a token (a server with no tokenizer, half a character) or mere framing
    (a role, a finish reason). The server's own count of tokens decides.
    """

    def __init__(self) -> None:
        self._decode = msgspec.json.Decoder(_Event).decode
        self._pending = b""
        self._with_text = TokenClock()  # events with text
        self._any = TokenClock()  # events that may be tokens
        self._textless_finish: float | None = None
        self._parts: list[str] = []
        self._usage = _Usage()
        self._last = self._final = _Event()
        self._finished = False
        self.done = False

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._pending = (self._pending + data).split(b"\n")
        if len(self._pending) > MAX_EVENT_BYTES:
            raise BadReply(f"an event of more than {MAX_EVENT_BYTES >> 20} MiB")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line[5:].strip()
            if payload == b"[DONE]":
                self.done = True
            elif payload:
                try:
                    self._event(self._decode(payload), now)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise BadReply(f"a malformed event ({error})") from None

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        if not (self._finished or self.done):
            raise BadReply("the stream ended early" if self._any.arrivals else "the reply is not a stream")
        if not self._any.arrivals and self._textless_finish is None:
            raise BadReply("the stream had no tokens")

    @property
    def text(self) -> str:
        return "".join(self._parts) or _lenient(self._last.text, str) or ""

    @property
    def token_ids(self) -> list[int] | None:
        return _lenient(self._last.output_ids, list[int])

    def fill(self, record: Record, now: float, tokenizer: Tokenizer | None = None) -> None:
        usage = self._usage
        stated = usage.completion_tokens
        clock = self._with_text
        if tokenizer and stated is None:  # an estimate: text does not always tokenise as it was generated
            estimate = clock.arrivals
            if estimate < record.wanted_tokens:
                estimate = max(estimate, len(tokenizer.encode(self.text, add_special_tokens=False)))
            record.output_tokens = min(estimate, record.wanted_tokens)
        if clock.arrivals < (stated or 1):
            clock = self._any
            enough = clock.arrivals >= (stated or record.wanted_tokens)
            if self._textless_finish is not None and not enough:
                clock.tick(self._textless_finish)
        record.output_tokens = stated or record.output_tokens or clock.arrivals
        record.input_tokens = usage.prompt_tokens or record.input_tokens
        record.cached_tokens = (usage.prompt_tokens_details or usage).cached_tokens
        record.timings = _lenient(self._final.timings, Timings)
        clock.fill(record, now)

    def _event(self, event: _Event, now: float) -> None:
        if event.error:
            raise BadReply(error_text(event.error))
        if event.meta_info:
            self._generated(event, event.meta_info, now)
            return
        self._usage = event.usage or self._usage
        if not event.choices:
            return
        choice = event.choices[0]
        text, delta = choice.text, choice.delta
        if delta:
            text = delta.content or delta.reasoning_content or delta.reasoning
        if choice.finish_reason:
            self._finish(event, choice.finish_reason, choice.finish_reason)
        if text or (delta and delta.tool_calls):
            self._parts.append(text or "")
            self._with_text.tick(now)
            self._any.tick(now)
        elif choice.finish_reason:
            self._textless_finish = now
        elif not (delta and delta.role):
            self._any.tick(now)

    def _generated(self, event: _Event, meta: _Usage, now: float) -> None:
        if reason := meta.finish_reason:
            self._finish(event, reason.get("type") if isinstance(reason, dict) else reason, reason)
        if meta.completion_tokens is None or meta.completion_tokens > (self._usage.completion_tokens or 0):
            self._any.tick(now)
        self._usage, self._last = meta, event

    def _finish(self, event: _Event, kind: object, reason: object) -> None:
        if kind in FAILED_FINISHES:
            raise BadReply(f"the server aborted the request: {error_text(reason)}")
        self._finished, self._final = True, event


def _lenient(raw: msgspec.Raw, kind: Any) -> Any:
    """Other servers use these names for other things."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.DecodeError:
        return None
