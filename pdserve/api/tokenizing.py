"""/tokenize, /detokenize and /tokenizer_info."""

from typing import Any

import msgspec

from pdserve.api.conversation import render_prompt
from pdserve.api.planner import Planner, split_prompts
from pdserve.api.schemas import ChatRequest, DetokenizeRequest, TokenizeRequest
from pdserve.common.card import ModelCard
from pdserve.common.errors import Refused


def tokenize(body: TokenizeRequest, planner: Planner) -> dict[str, Any]:
    if (body.prompt is None) == (body.messages is None):
        raise Refused(400, "Give either `prompt` or `messages`.", "prompt")
    text, add_special_tokens = body.prompt, body.add_special_tokens is not False
    if text is None:
        chat = msgspec.convert(body, ChatRequest, from_attributes=True)
        text, add_special_tokens = render_prompt(chat, planner), bool(body.add_special_tokens)
    texts = [text] if isinstance(text, str) else text
    planner.check_count(len(texts))
    # Clients count the tokens of texts that are too long, in order to cut them.
    limit = planner.config.max_request_bytes
    tokens = [planner.model.vocabulary.encode(each, add_special_tokens, limit) for each in texts]
    if isinstance(text, str):
        return {"tokens": tokens[0], "count": len(tokens[0]), "max_model_len": planner.longest_request}
    return {"tokens": tokens, "count": list(map(len, tokens)), "max_model_len": planner.longest_request}


def detokenize(body: DetokenizeRequest, planner: Planner) -> dict[str, Any]:
    vocabulary = planner.model.vocabulary
    vocabulary.require_tokenizer()
    lists: list[Any] = split_prompts(body.tokens, "tokens")
    planner.check_count(len(lists))
    for tokens in lists:
        planner.check_token_ids(tokens, "tokens")
    texts = [vocabulary.decode(tokens, bool(body.skip_special_tokens)) for tokens in lists]
    text = texts if body.tokens and isinstance(body.tokens[0], list) else texts[0]
    return {"text": text, "prompt": text}  # SGLang's name for it, and vLLM's


def tokenizer_info(card: ModelCard, longest_request: int) -> dict[str, Any]:
    if card.tokenizer_json is None:
        raise Refused(404, "This model is served without a tokenizer.")
    return {
        **card.special_tokens,
        "chat_template": card.chat_templates.get("default"),
        "model_max_length": longest_request,
        "vocab_size": card.vocab_size,
    }
