"""The replies of OpenAI's and SGLang's routes, for the OpenAPI page.

Replies are built as plain dicts for speed, and the tests check them against these types.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from pdserve.api.schemas import requests
from pdserve.common.request import Timings

Scored = tuple[float | None, int, str | None]  # logprob, token id, text


class Problem(Struct):
    message: str
    type: str
    param: str | None
    code: int


class Error(Struct):
    error: Problem


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails | UnsetType = UNSET


class _Choice(Struct, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"]
    matched_stop: str | int | None
    token_ids: list[int] | UnsetType = UNSET


class _Envelope(Struct, kw_only=True):
    id: str
    created: int
    model: str
    system_fingerprint: str | UnsetType = UNSET  # the workers' --weight-version
    usage: Usage
    timings: Timings | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | UnsetType = UNSET


class Completion(_Envelope):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[requests.ToolCall] | UnsetType = UNSET


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(_Envelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET


class FinishReason(Struct):
    type: Literal["stop", "length", "abort"]
    matched: str | int | UnsetType = UNSET
    length: int | UnsetType = UNSET


class MetaInfo(Struct):
    id: str
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: float
    input_token_logprobs: list[Scored] | UnsetType = UNSET
    output_token_logprobs: list[Scored] | UnsetType = UNSET
    input_top_logprobs: list[list[Scored] | None] | UnsetType = UNSET
    output_top_logprobs: list[list[Scored]] | UnsetType = UNSET


class Generated(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    timings: Timings | UnsetType = UNSET


class Tokenized(Struct):
    tokens: list[int | list[int]]
    count: int | list[int]
    max_model_len: int
    token_strs: list[str | list[str]] | UnsetType = UNSET


class Detokenized(Struct):
    text: str | list[str]
    prompt: str | list[str]
