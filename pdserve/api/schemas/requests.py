"""Request bodies. Null means unset, and unknown fields pass unless `UNSUPPORTED` names them."""

import codecs
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdserve.api.schemas.unsupported import UNSUPPORTED
from pdserve.common.errors import Refused
from pdserve.common.request import MAX_TOP_LOGPROBS

MAX_N = 128
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_LISTED_TOKENS = 1024
MAX_TOOLS = 256

T = TypeVar("T")
TokenId = Annotated[int, Meta(ge=0, lt=1 << 31)]
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Position = Annotated[int, Meta(ge=-1, lt=1 << 31)]
Priority = Annotated[int, Meta(gt=-(1 << 31), lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
Label = Annotated[str, Meta(max_length=256)]
Salt = Annotated[str, Meta(max_length=1024)]
Name = Annotated[str, Meta(min_length=1, max_length=128)]
JsonObject = dict[str, Any]


UNSUPPORTED_IN_MESSAGES = ("audio", "function_call", "prefix", "tools")

# The base of bodies whose unsupported options are kept, to be refused by name.
if TYPE_CHECKING:
    Checked = Struct
else:
    Checked = msgspec.defstruct("Checked", [(name, Any, None) for name in UNSUPPORTED], kw_only=True)


class Options(Checked, kw_only=True):
    """How to sample and when to stop: the same on every route, and offline."""

    max_tokens: Count | None = None
    min_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_LISTED_TOKENS)] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: str | JsonObject | None = None
    regex: str | None = None
    ebnf: str | None = None
    priority: Priority | None = None
    cache_salt: Salt | None = None
    extra_key: Salt | None = None
    lora_path: Label | list[Label | None] | bool | None = None  # an adapter's name, as in SGLang


class NamedSchema(Struct):
    schema: JsonObject | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: JsonObject | None = None  # llama.cpp's, beside the type `json_object`


class StructuredOutputs(Struct):
    """vLLM's. Give one of the first five."""

    json: str | JsonObject | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    # Parsed only so that they can be refused.
    structural_tag: Any = None
    whitespace_pattern: Any = None
    disable_additional_properties: Any = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIRequest(Options, kw_only=True):
    served: ClassVar[tuple[str, ...]] = ("structured_outputs",)  # of `UNSUPPORTED`

    model: str | None = None
    max_completion_tokens: Count | None = None
    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | Literal[""] | bool | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    rid: Label | None = None
    request_id: Label | None = None

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.max_tokens is None:
            self.max_tokens = self.max_new_tokens
        if self.min_tokens is None:
            self.min_tokens = self.min_new_tokens
        if self.seed is None:
            self.seed = self.sampling_seed


class CompletionRequest(OpenAIRequest, kw_only=True):
    served = ("structured_outputs", "suffix")
    takes_token_ids: ClassVar[bool] = True

    prompt: str | list[TokenId | str | list[TokenId]]
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None


class ImageUrl(Struct):
    url: str  # `detail` changes nothing: the model's processor chooses the size


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | JsonObject | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for `reasoning_content`
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # Parsed only so that they can be refused.
    audio: Any = None
    function_call: Any = None
    prefix: Any = None
    tools: Any = None


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class NamedChoice(Struct, tag="function"):
    function: Function


class SubsetChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedChoice | SubsetChoice | None


class ThinkingSwitch(Struct):
    """Anthropic's and DeepSeek's `thinking`, or OpenAI's and OpenRouter's `reasoning`."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Position | None = None
    max_tokens: Position | None = None
    exclude: bool | None = None


Switch = ThinkingSwitch | Literal[""] | bool | None


class ChatRequest(OpenAIRequest, kw_only=True):
    served = ("structured_outputs", "thinking", "reasoning", "thinking_token_budget", "max_thinking_tokens")

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[JsonObject] | None = None
    reasoning_effort: str | None = None
    thinking: Switch = None
    reasoning: Switch = None
    thinking_token_budget: Position | None = None  # -1 is no limit
    max_thinking_tokens: Position | None = None  # SGLang's name for it
    separate_reasoning: bool | None = None
    include_reasoning: bool | None = None
    # Parsed only so that they can be refused.
    echo: bool | None = None
    input_ids: Any = None


class SamplingParams(Options, kw_only=True):
    """The options, with SGLang's names for three of them."""

    max_new_tokens: Count | msgspec.UnsetType | None = msgspec.UNSET  # null: as many as fit
    min_new_tokens: Count | None = None
    sampling_seed: int | None = None
    response_format: JsonObject | None = None  # parsed only so that it can be refused


# Sampling options that /generate would silently ignore if they were given outside `sampling_params`.
_TOP_LEVEL = {*UNSUPPORTED, "priority", "cache_salt", "extra_key", "lora_path"}
MISPLACED = tuple(name for name in SamplingParams.__struct_fields__ if name not in _TOP_LEVEL)
if TYPE_CHECKING:
    Placed = Checked
else:
    Placed = msgspec.defstruct(
        "Placed", [(name, Any, None) for name in MISPLACED], bases=(Checked,), kw_only=True
    )


class GenerateRequest(Placed, kw_only=True):
    """In a batch, a list gives each prompt its own value."""

    served: ClassVar[tuple[str, ...]] = ("image_data",)
    takes_token_ids: ClassVar[bool] = True

    model: str | None = None
    image_data: str | list[str | list[str] | None] | None = None
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None
    sampling_params: SamplingParams | list[SamplingParams] | None = None
    stream: bool | None = None
    rid: Label | list[Label] | None = None
    priority: Priority | None = None
    cache_salt: Salt | list[Salt | None] | None = None
    extra_key: Salt | list[Salt | None] | None = None
    lora_path: Label | list[Label | None] | bool | None = None
    return_logprob: bool | list[bool] | None = None
    logprob_start_len: Position | list[Position] | None = None
    top_logprobs_num: TopCount | list[TopCount] | None = None
    return_text_in_logprobs: bool | None = None


class TokenizeRequest(Checked, kw_only=True):
    """Give `prompt` or `messages`."""

    served: ClassVar[tuple[str, ...]] = ("thinking", "reasoning")

    model: str | None = None
    prompt: str | list[str] | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    tool_choice: ToolChoice = None
    documents: list[JsonObject] | None = None
    reasoning_effort: str | None = None
    thinking: Switch = None
    reasoning: Switch = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct):
    takes_token_ids: ClassVar[bool] = True

    tokens: list[TokenId | list[TokenId]]
    model: str | None = None
    skip_special_tokens: bool | None = None


def parse(body: bytes | bytearray, kind: type[T]) -> T:
    start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
    try:
        # Not strict: other servers take 16.0 for 16, and clients rely on that.
        return msgspec.json.decode(memoryview(body)[start:], type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refused(400, f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise Refused(400, "The body is nested too deeply.") from None


def invalid(error: msgspec.ValidationError) -> Refused:
    problem, _, path = str(error).rpartition("`$.")
    if not problem:
        missing = str(error).partition("required field `")[2].rstrip("`")
        return Refused(400, f"{str(error)[:300]}.", missing or None)
    param = path.rstrip("`")
    return Refused(400, f"Invalid `{param}`: {problem.partition(' - at ')[0][:300]}.", param)
