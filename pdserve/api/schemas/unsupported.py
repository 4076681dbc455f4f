"""Request fields of OpenAI, vLLM and SGLang that would change a reply or its isolation, and are not served.

To ignore one would give a wrong answer with status 200, so each is refused by name. docs/api.md lists them.
"""

from collections.abc import Iterable

from pdserve.common.errors import Refused

_OFF: tuple[object, ...] = (False, "", {})

_ISOLATION = ("skip_reading_prefix_cache",)
_DECODING = (
    *("use_beam_search", "bad_words", "allowed_token_ids", "no_repeat_ngram_size", "repetition_detection"),
    *("stop_regex", "logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"),
    *("extra_args", "watermarking", "require_reasoning", "moderation", "web_search_options"),
)
_GRAMMARS = (
    *("structured_outputs", "structural_tag", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "guided_whitespace_pattern"),
)
# These shape the prompt, so /tokenize refuses them too.
PROMPT_FIELDS = ("chat_template", "functions", "thinking", "reasoning", "task", "truncate_prompt_tokens")
_INPUTS = (
    *("suffix", "prompt_embeds", "input_embeds", "positional_embed_overrides", "session_params"),
    *("image_data", "audio_data", "video_data", "mm_processor_kwargs"),
    *("decision_layout", "multi_item_delimiter_indices", "token_indices_to_pool"),
)
_OUTPUTS = (
    *("audio", "token_ids_logprob", "token_ids_logprob_rows", "logprob_token_ids"),
    *("prompt_logprob_token_ids", "return_hidden_states", "return_routed_experts", "return_indexer_topk"),
    *("return_entropy", "return_sampling_mask", "return_meta_info", "return_bytes", "return_prompt_text"),
    *("return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
    *("return_cached_tokens_details", "return_spec_tokens_details", "return_weight_versions"),
    *("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask"),
)
_SERVING = ("lora_id", "kv_transfer_params", "ec_transfer_params", "background")

# Each field, with the values beside null at which it changes nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        (*_ISOLATION, *_DECODING, *_GRAMMARS, *PROMPT_FIELDS, *_INPUTS, *_OUTPUTS, *_SERVING), _OFF
    ),
    "prompt_logprobs": (),
    "thinking_token_budget": (-1,),  # 0 is a budget: it forbids thinking
    "max_thinking_tokens": (),
    "function_call": ("none", "auto"),
    "truncate_prompt_tokens": (*_OFF, -1),  # -1 cuts only a prompt that we refuse as too long
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "beam_width": (1,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "bidir_prefix_len": (-1,),
    "watermark": (*_OFF, {"enabled": False}),
}

_REMEDIES = {
    "skip_reading_prefix_cache": "give a `cache_salt` that no other request has",
    **dict.fromkeys(
        ("thinking", "reasoning", "thinking_token_budget", "max_thinking_tokens"),
        "use /v1/chat/completions",
    ),
    **dict.fromkeys(_GRAMMARS, "use `response_format`, `json_schema`, `regex` or `ebnf`"),
    **dict.fromkeys(("functions", "function_call"), "use `tools` and `tool_choice`"),
    "image_data": "put images in the messages, or use /generate",
    **dict.fromkeys(("audio_data", "video_data"), "only text and images are served"),
    "lora_id": "give the adapter's name as `lora_path`",
    "chat_template": "start the server with --chat-template",
    "prompt_logprobs": "use `echo` with `logprobs`",
    "return_prompt_token_ids": "use `return_token_ids` on OpenAI's routes, or /tokenize",
}


def _turns_reasoning_off(value: object) -> bool:
    """Whether `thinking` or `reasoning` says what `reasoning_effort: "none"` does."""
    if not isinstance(value, dict):
        return value is False
    return value.get("type") == "disabled" or value.get("enabled") is False or value.get("effort") == "none"


def refuse_unsupported(body: object, names: Iterable[str] = UNSUPPORTED) -> None:
    """A body lists in `served` the fields that its own route serves."""
    served = getattr(body, "served", ())
    for name in names:
        if (value := getattr(body, name)) is None or name in served:
            continue
        if name in ("thinking", "reasoning") and _turns_reasoning_off(value):
            continue
        if not _is_neutral(value, UNSUPPORTED[name]):
            remedy = f": {_REMEDIES[name]}" if name in _REMEDIES else ""
            raise Refused(400, f"`{name}` is not supported{remedy}.", name)


def _is_neutral(value: object, neutral: tuple[object, ...]) -> bool:
    if value in neutral:
        return True
    if isinstance(value, dict):  # clients write out the unset fields of an object
        return {} in neutral and all(each is None for each in value.values())
    # In a batch each prompt may have its own value. A 0 in a list is a token id, though it equals False.
    return isinstance(value, list) and all(
        each is None or (each in neutral and (each is False or each != 0)) for each in value
    )
