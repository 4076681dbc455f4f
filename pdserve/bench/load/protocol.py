"""The requests of each endpoint, and the errors that servers answer with."""

from typing import Any

PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "generate": "/generate",
}
CONVERSATIONAL = ("chat", "responses", "messages")  # they take messages of text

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
    common = {"model": model, "stream": True, **sampling}
    if endpoint == "responses":
        return {**common, "input": prompt, "max_output_tokens": output_len, "store": False}
    if endpoint == "messages":
        return {**common, "messages": prompt, "max_tokens": output_len}
    return {
        **common,
        "messages" if endpoint == "chat" else "prompt": prompt,
        "max_tokens": output_len,
        "stream_options": {"include_usage": True},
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
