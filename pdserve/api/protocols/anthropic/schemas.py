"""The bodies of Anthropic's Messages API. Fields that change nothing, such as `cache_control`, just pass."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from pdserve.api.schemas.requests import (
    MAX_STOP_STRINGS,
    MAX_TOOLS,
    Count,
    JsonObject,
    Name,
    Options,
    StopString,
)

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class AnthropicBlock(Struct):
    """A content block of any type, so that a type which is not served can be refused by name."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: JsonObject | None = None
    tool_use_id: str | None = None
    content: "str | list[AnthropicBlock] | JsonObject | None" = None
    is_error: bool | None = None
    source: str | JsonObject | None = None


class AnthropicMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[AnthropicBlock]


class AnthropicTool(Struct):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class AnthropicThinking(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class AnthropicOutputFormat(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class AnthropicOutputConfig(Struct):
    format: AnthropicOutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    task_budget: Any = None  # parsed only so that it can be refused


class ContextEdit(Struct):
    type: str
    keep: str | JsonObject | None = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class MessagesRequest(Options, kw_only=True):
    """`max_tokens` is required, except to count tokens."""

    served = ("thinking",)

    messages: Annotated[list[AnthropicMessage], Meta(min_length=1)]
    model: str | None = None
    system: str | list[AnthropicBlock] | None = None
    stream: bool | None = None
    stop_sequences: Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    tools: Annotated[list[AnthropicTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: AnthropicThinking | None = None
    output_config: AnthropicOutputConfig | None = None
    output_format: AnthropicOutputFormat | None = None  # the earlier name of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: JsonObject | None = None
    # Parsed only so that they can be refused.
    container: Any = None
    mcp_servers: Any = None
    compaction: Any = None
    thread: Any = None
    resumption: Any = None


class AnthropicText(Struct, tag="text"):
    text: str


class AnthropicThought(Struct, tag="thinking"):
    thinking: str
    signature: str


class AnthropicToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: JsonObject


ReplyBlock = AnthropicText | AnthropicThought | AnthropicToolUse


class ThinkingTokens(Struct):
    thinking_tokens: int


class AnthropicUsage(Struct):
    input_tokens: int  # without those read from the cache
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens
    cache_creation_input_tokens: int = 0


class AnthropicReply(Struct, tag="message"):
    id: str
    model: str
    content: list[ReplyBlock]
    usage: AnthropicUsage
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class CountedTokens(Struct):
    input_tokens: int


class AnthropicErrorDetail(Struct, omit_defaults=True):
    type: str
    message: str
    details: JsonObject | None = None


class AnthropicError(Struct, tag="error"):
    error: AnthropicErrorDetail
