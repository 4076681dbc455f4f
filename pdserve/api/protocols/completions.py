"""/v1/completions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from fastapi import Request, Response

from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.fill_in_middle import END_TOKENS, fim_layout
from pdserve.api.prompting.jobs import JobPlanner, Prompt, PromptSpec, split_prompts
from pdserve.api.protocols.openai import OpenAIReply, check_best_of, format_grammar
from pdserve.api.reply import finite
from pdserve.api.routes import ApiProtocol, generate_reply
from pdserve.api.schemas import replies
from pdserve.api.schemas.requests import CompletionRequest
from pdserve.api.vocabulary import Detokenizer
from pdserve.common.errors import Refused
from pdserve.common.request import Logprob

DEFAULT_MAX_TOKENS = 16
PROTOCOL = ApiProtocol()


def _with_suffix(
    body: CompletionRequest, prompts: list[Prompt], planner: JobPlanner
) -> tuple[list[Prompt], list[int]]:
    """Prompts that ask for the text between each one and the suffix, and the tokens that end that text."""
    vocabulary, suffix = planner.model.vocabulary, body.suffix or ""
    layout = fim_layout(vocabulary)
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if body.echo or len(texts) < len(prompts):
        raise Refused(
            400, "`suffix` cannot be combined with `echo`, or with a prompt of token ids.", "suffix"
        )
    if len(texts) * len(suffix) > (limit := planner.config.max_request_bytes):
        raise Refused(400, f"The prompts' copies of `suffix` would exceed {limit} characters.", "suffix")
    stop_ids = [] if body.ignore_eos else sorted(vocabulary.ids_of([*layout.markers, *END_TOKENS]))
    return [layout.prompt(text, suffix) for text in texts], stop_ids


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl"
    full_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, planner: JobPlanner) -> None:
        check_best_of(body)
        prompts = split_prompts(body.prompt, "prompt")
        planner.check_count(len(prompts))
        grammar = format_grammar(body)
        stop_ids: list[int] = []
        if body.suffix:
            prompts, stop_ids = _with_suffix(body, prompts, planner)
        specs = [
            PromptSpec(
                prompt,
                body,
                DEFAULT_MAX_TOKENS,
                add_special_tokens=body.add_special_tokens is not False,
                logprobs=body.logprobs,
                score_prompt_from=1 if body.echo and body.logprobs is not None else None,
                grammar=grammar,
                repeats_prompt=bool(body.echo or body.return_token_ids),
                stop_token_ids=stop_ids,
            )
            for prompt in prompts
        ]
        super().__init__(body, planner, planner.samples(specs))
        self._echoes: list[str] = []
        if body.echo:
            self._echoes = [p if isinstance(p, str) else self.vocabulary.decode(p) for p in prompts]
        self._offsets: dict[int, tuple[Detokenizer, int]] = {}

    def full_choice(self, sample: OutputSample) -> dict[str, Any]:
        return self._choice(sample, sample.text, 0)

    def chunk_choice(self, sample: OutputSample, piece: str) -> dict[str, Any]:
        return self._choice(sample, piece, sample.newest)

    def plain_choice(self, piece: Any) -> dict[str, Any]:
        return {"text": piece}

    def _choice(self, sample: OutputSample, text: str, start: int) -> dict[str, Any]:
        """The choice for the tokens from `start` on. The first brings the echoed prompt."""
        echoing = bool(self._echoes) and start == 0
        echo = self._echoes[sample.prompt_index] if echoing else ""
        choice: dict[str, Any] = {"text": echo + text}
        if self.with_token_ids and start == 0:
            choice["prompt_token_ids"] = sample.job.prompt
        if not self.with_logprobs:
            return choice
        tokens = sample.tokens[start:]
        scores: Sequence[Logprob | None] = sample.logprobs[start:]
        offsets = self._text_offsets(sample, tokens, len(echo))
        if echoing and len(sample.prompt_logprobs) == len(sample.job.prompt) - 1:  # unless aborted unscored
            tokens = sample.job.prompt + tokens
            scores = [None, *sample.prompt_logprobs, *scores]
            offsets = self._prompt_offsets(sample.job.prompt, echo) + offsets
        labels = [self.label(token) for token in tokens]
        logprobs = {
            "tokens": labels,
            "token_logprobs": [score and finite(score.value) for score in scores],
            "top_logprobs": [s and self._top(label, s) for label, s in zip(labels, scores, strict=True)],
            "text_offset": offsets,
        }
        return choice | {"logprobs": logprobs}

    def _top(self, label: str, score: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in score.top:
            top.setdefault(self.label(token), finite(value))
        top.setdefault(label, finite(score.value))
        return top

    def _text_offsets(self, sample: OutputSample, tokens: list[int], start: int) -> list[int]:
        """Where each token begins in the choice's text. Text buffered for stop matching counts."""
        if sample.index not in self._offsets:
            self._offsets[sample.index] = Detokenizer(self.vocabulary, sample.detokenizer.hidden), start
        text, offset = self._offsets[sample.index]
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += len(text.add(token))
        self._offsets[sample.index] = text, offset
        return offsets

    def _prompt_offsets(self, prompt: list[int], echo: str) -> list[int]:
        """Counted from the end: a tokenizer may have put a token or a space before the client's text."""
        text = Detokenizer(self.vocabulary, frozenset())
        lengths = [len(text.add(token)) for token in prompt]
        first = len(echo) - sum(lengths) - len(text.flush())
        return [max(0, offset) for offset in accumulate(lengths[:-1], initial=first)]


@PROTOCOL.route("POST", "/v1/completions", CompletionRequest, replies.Completion, generates=True)
async def completions(request: Request) -> Response:
    """Continue one prompt or several, given as text or token ids."""
    return await generate_reply(request, CompletionRequest, CompletionReply)
