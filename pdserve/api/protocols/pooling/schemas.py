"""The bodies of embeddings, scores and reranking. Null means unset."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from pdserve.api.schemas.requests import MAX_LISTED_TOKENS, JsonObject, Label, Priority, Salt, TokenId
from pdserve.common.errors import Refused

Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]
Labels = Annotated[list[TokenId], Meta(min_length=1, max_length=MAX_LISTED_TOKENS)]


class TextPart(Struct):
    """A text as an object. The other fields are parsed only so that they can be refused."""

    text: str | None = None
    image: Any = None
    video: Any = None
    content: Any = None


Texts = str | TextPart | list[str | TextPart]


class PoolingOptions(Struct, kw_only=True):
    """What the three routes have in common."""

    # Fields of SGLang and vLLM that would change the reply, each with the value at which it does not.
    refused: ClassVar[JsonObject] = {
        **dict.fromkeys(("embed_override_token_id", "embed_overrides", "query_embed_overrides")),
        **dict.fromkeys(("item_embed_overrides", "score_extraction_token", "messages", "chat_template")),
        **dict.fromkeys(("mm_processor_kwargs", "max_tokens_per_query")),
        **dict.fromkeys(("return_pooled_hidden_states", "stream"), False),
    }

    model: str | None = None
    rid: Label | list[Label] | None = None
    request_id: Label | None = None
    priority: Priority | None = None
    cache_salt: Salt | None = None
    extra_key: Salt | None = None
    lora_path: Label | list[Label | None] | bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None  # -1: the model's limit
    truncation_side: Literal["left", "right"] | None = None

    embed_override_token_id: Any = None
    embed_overrides: Any = None
    query_embed_overrides: Any = None
    item_embed_overrides: Any = None
    score_extraction_token: Any = None
    messages: Any = None
    chat_template: Any = None
    mm_processor_kwargs: Any = None
    max_tokens_per_query: Any = None
    return_pooled_hidden_states: Any = None
    stream: Any = None

    def check(self) -> None:
        for name, neutral in self.refused.items():
            if (value := getattr(self, name)) is not None and value is not neutral:
                raise Refused(400, f"`{name}` is not supported.", name)


class EmbeddingRequest(PoolingOptions, kw_only=True):
    takes_token_ids: ClassVar[bool] = True

    input: str | list[TokenId | str | TextPart | list[TokenId]] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None  # this and the next are for base64
    endianness: Literal["native", "little", "big"] | None = None
    dimensions: Positive | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for `normalize`
    prompt_name: Label | None = None  # one of the checkpoint's prompts, to put before each text


class RelevanceOptions(PoolingOptions, kw_only=True):
    """How a query and a document become a score."""

    instruct: str | None = None
    instruction: str | None = None  # vLLM's name for it
    chat_template_kwargs: JsonObject | None = None
    label_token_ids: list[TokenId | Labels] | None = None
    max_tokens_per_doc: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None
    use_activation: bool | None = None  # false: log-odds in place of a probability


class ScoreRequest(RelevanceOptions, kw_only=True):
    """SGLang's form has `query` and `items`. vLLM's has two sides, each under one of three names."""

    takes_token_ids: ClassVar[bool] = True

    query: str | list[TokenId] | None = None
    items: str | list[str | list[TokenId]] | None = None
    item_first: bool | None = None
    apply_softmax: bool | None = None
    temperature: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    return_token_logprobs: bool | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class RerankRequest(RelevanceOptions, kw_only=True):
    query: str | TextPart
    documents: list[str | TextPart]
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0: all
    return_documents: bool | None = None


# Replies, for the OpenAPI page.


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]


class EmbeddingEntry(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class PairEntry(Struct):
    object: Literal["score"]
    index: int
    score: float


class _Envelope(Struct):
    id: str
    created: int
    model: str
    usage: PoolingUsage


class EmbeddingList(_Envelope):
    object: Literal["list"]
    data: list[EmbeddingEntry]


class ScoreList(_Envelope):
    """SGLang's form gets `scores`, and vLLM's gets `data`."""

    object: Literal["scoring", "list"]
    scores: list[list[float]] | None = None
    token_logprobs: list[list[float]] | None = None
    data: list[PairEntry] | None = None


class RankedDocument(Struct):
    index: int
    score: float
    meta_info: JsonObject
    document: str | None = None


class RerankResult(Struct):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] | None = None


class RerankResults(_Envelope):
    results: list[RerankResult]
