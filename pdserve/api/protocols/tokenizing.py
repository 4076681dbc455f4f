"""/tokenize and /detokenize."""

from typing import Any

import msgspec
from fastapi import Request, Response

from pdserve.api.prompting.jobs import JobPlanner, PromptSpec, split_prompts
from pdserve.api.prompting.rendering import render_prompt
from pdserve.api.protocols.chat import decode_prompt
from pdserve.api.routes import ApiProtocol, front_end, json_response
from pdserve.api.schemas import replies
from pdserve.api.schemas.requests import DetokenizeRequest, Options, TokenizeRequest
from pdserve.api.schemas.unsupported import PROMPT_FIELDS, refuse_unsupported
from pdserve.common.errors import Refused

# Clients count the tokens of texts that are too long, in order to cut them, so a text may exceed the context.
TEXT_TOKENS = 1 << 18
PROTOCOL = ApiProtocol()


def _most_tokens(planner: JobPlanner) -> int:
    return max(TEXT_TOKENS, 2 * planner.longest_request)


def _tokenize(body: TokenizeRequest, planner: JobPlanner) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise Refused(400, "Give either `prompt` or `messages`.", "prompt")
    refuse_unsupported(body, PROMPT_FIELDS)
    text, add_special_tokens = body.prompt, body.add_special_tokens is not False
    images: list[str] = []
    if text is None:
        conversation = decode_prompt(body, planner.model)
        images = conversation.images
        text, add_special_tokens = render_prompt(conversation, planner.model), conversation.add_special_tokens
    texts = [text] if isinstance(text, str) else text
    planner.check_count(len(texts))
    vocabulary, total = planner.model.vocabulary, 0
    fields: dict[str, list[Any]] = {"tokens": [], "count": []}
    if body.return_token_strs:
        fields["token_strs"] = []
    for each in texts:
        spec = PromptSpec(each, Options(), add_special_tokens=add_special_tokens, images=images)
        tokens = planner.encode(spec, _most_tokens(planner)).tokens
        planner.check_tokens(total := total + len(tokens), "tokens")
        fields["tokens"].append(_as_json(tokens))
        fields["count"].append(len(tokens))
        if body.return_token_strs:
            fields["token_strs"].append(_as_json([vocabulary.piece(token) for token in tokens]))
    reply = {name: values[0] if isinstance(text, str) else values for name, values in fields.items()}
    return {**reply, "max_model_len": planner.longest_request}


def _as_json(values: list[Any]) -> msgspec.Raw:
    """JSON takes a fraction of the memory that the list does."""
    return msgspec.Raw(msgspec.json.encode(values))


def _detokenize(body: DetokenizeRequest, planner: JobPlanner) -> dict[str, Any]:
    vocabulary = planner.model.vocabulary
    vocabulary.require_tokenizer()
    lists: list[Any] = split_prompts(body.tokens, "tokens")
    planner.check_count(len(lists))
    texts, total, size = [], 0, 0
    for tokens in lists:
        if len(tokens) > (limit := _most_tokens(planner)):
            raise Refused(400, f"A list has {len(tokens)} tokens; the limit is {limit}.", "tokens")
        planner.check_tokens(total := total + len(tokens), "tokens")
        planner.check_token_ids(tokens, "tokens")
        texts.append(vocabulary.decode(tokens, bool(body.skip_special_tokens)))
        if (size := size + len(texts[-1])) > (limit := planner.config.max_request_bytes):
            raise Refused(400, f"The text would have more than {limit} characters.", "tokens")
    text = texts if body.tokens and isinstance(body.tokens[0], list) else texts[0]
    return {"text": text, "prompt": text}  # SGLang's name for it, and vLLM's


@PROTOCOL.route("POST", "/tokenize", TokenizeRequest, replies.Tokenized)
async def tokenize(request: Request) -> Response:
    """The token ids of a text, of several, or of a conversation's prompt."""
    return json_response(await front_end(request).handle(request, TokenizeRequest, _tokenize))


@PROTOCOL.route("POST", "/detokenize", DetokenizeRequest, replies.Detokenized)
async def detokenize(request: Request) -> Response:
    """The text of a list of token ids, or of several."""
    return json_response(await front_end(request).handle(request, DetokenizeRequest, _detokenize))
