"""The bodies of /v1/responses. A `type` is any text here, so that one we do not serve is refused by name."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from pdserve.api.schemas.requests import (
    MAX_TOOLS,
    Count,
    JsonObject,
    Label,
    Name,
    Options,
    Position,
    TopCount,
)

ItemStatus = Literal["in_progress", "completed", "incomplete"]
Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ItemPart(Struct, omit_defaults=True):
    type: Label
    text: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None
    image_url: str | None = None
    detail: Label | None = None  # it changes nothing: the model's processor chooses the size


class ConversationItem(Struct, omit_defaults=True):
    """A message, reasoning, a call, a call's output, or a reference to a stored item."""

    type: Label | None = None
    id: Label | None = None
    status: ItemStatus | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] | None = None
    encrypted_content: str | None = None
    call_id: Label | None = None
    name: Label | None = None
    namespace: Label | None = None
    arguments: str | JsonObject | None = None
    input: str | None = None
    output: str | list[ItemPart] | JsonObject | None = None


class CustomFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["regex", "lark"] | None = None
    definition: str | None = None


class ResponsesTool(Struct, omit_defaults=True):
    type: Label
    name: Name | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    # Parsed only so that they can be refused.
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    is_async: bool | None = field(default=None, name="async")


class ChosenTools(Struct, omit_defaults=True):
    type: Label
    name: Name | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: JsonObject | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: str | None = None
    experimental: Any = None


class PromptCacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesRequest(Options, kw_only=True):
    served: ClassVar[tuple[str, ...]] = ("reasoning", "thinking_token_budget")  # of `UNSUPPORTED`

    model: str | None = None
    input: str | list[ConversationItem] | None = None
    instructions: str | None = None
    previous_response_id: Label | None = None
    store: bool | None = None
    stream: bool | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: Position | None = None
    chat_template_kwargs: JsonObject | None = None
    include: list[Label] | None = None
    top_logprobs: TopCount | None = None
    metadata: Metadata | None = None
    # These change nothing, and are returned as they came.
    max_tool_calls: Count | None = None  # it limits hosted tools only
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    # Parsed only so that they can be refused.
    truncation: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    background_options: Any = None
    access_programs: Any = None
    storage_routing: Any = None
    image: Any = None
    messages: Any = None
    response_format: Any = None
    reasoning_effort: Any = None
    max_completion_tokens: Any = None

    def __post_init__(self) -> None:
        if self.max_output_tokens is not None:
            self.max_tokens = self.max_output_tokens


# The replies, for the OpenAPI page.


class ResponseObject(Struct):
    """OpenAI's, which also repeats the request's options."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete", "cancelled"]
    output: list[ConversationItem]
    usage: JsonObject
    store: bool


class ItemPage(Struct):
    object: Literal["list"]
    data: list[ConversationItem]
    first_id: str
    last_id: str
    has_more: bool


class DeletedResponse(Struct):
    id: str
    object: Literal["response.deleted"]
    deleted: bool
