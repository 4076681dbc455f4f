"""What OpenAI's completions and chat have in common: the envelope, usage and response formats."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.jobs import JobPlanner, json_grammar
from pdserve.api.reply import DONE, SLOT, HttpReply, event
from pdserve.api.schemas.requests import OpenAIRequest, ResponseFormat, StreamOptions, StructuredOutputs
from pdserve.common.errors import Refused
from pdserve.common.request import Grammar


def check_best_of(body: OpenAIRequest) -> None:
    if body.best_of not in (None, 1, body.n):
        raise Refused(400, "`best_of` is not supported: use `n` with logprobs, and choose.", "best_of")


def format_grammar(body: OpenAIRequest) -> Grammar | None:
    given = [_response_format(body.response_format)]
    if isinstance(body.structured_outputs, StructuredOutputs):
        given += _structured_outputs(body.structured_outputs)
    grammars = [grammar for grammar in given if grammar]
    if len(grammars) > 1:
        message = "Give one of `response_format` and the constraints of `structured_outputs`."
        raise Refused(400, message, "structured_outputs")
    return grammars[0] if grammars else None


def _structured_outputs(wanted: StructuredOutputs) -> list[Grammar | None]:
    for name in ("structural_tag", "whitespace_pattern", "disable_additional_properties"):
        if getattr(wanted, name):
            raise Refused(400, f"`structured_outputs.{name}` is not supported.", "structured_outputs")
    choices = " | ".join(msgspec.json.encode(choice).decode() for choice in wanted.choice or ())
    return [
        None if wanted.json is None else json_grammar(wanted.json),
        json_grammar({"type": "object"}) if wanted.json_object else None,
        Grammar("regex", wanted.regex) if wanted.regex else None,
        Grammar("ebnf", wanted.grammar) if wanted.grammar else None,
        Grammar("ebnf", f"%llguidance {{}}\nstart: {choices}") if choices else None,
    ]


def _response_format(wanted: ResponseFormat | None) -> Grammar | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return json_grammar(wanted.schema or {"type": "object"})
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise Refused(400, "`response_format.json_schema.schema` is missing.", "response_format")
    return json_grammar(wanted.json_schema.schema)


def _id_label(token: int) -> str:
    return f"token_id:{token}"


class OpenAIReply(HttpReply):
    id_prefix: str
    full_object: str
    chunk_object: str

    def __init__(self, body: OpenAIRequest, planner: JobPlanner, samples: Sequence[OutputSample]) -> None:
        super().__init__(samples, bool(body.stream))
        self.vocabulary = planner.model.vocabulary
        self.with_token_ids = bool(body.return_token_ids)
        self.label = _id_label if body.return_tokens_as_token_ids else self.vocabulary.label
        self.with_logprobs = samples[0].job.sampling.logprobs is not None
        options = body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = bool(options.continuous_usage_stats)
        self.id = body.rid or f"{self.id_prefix}-{body.request_id or planner.request_id}"
        self._envelope = {
            "id": self.id,
            "object": self.chunk_object if self.streamed else self.full_object,
            "created": int(time.time()),
            "model": planner.name,
        }
        self.first_fields: dict[str, Any] = {}  # fields of an unstreamed body, or of a stream's first chunk
        self._prompt_tokens = sum({s.prompt_index: len(s.job.prompt) for s in samples}.values())
        self._streamed_tokens = 0
        self.parse: Callable[[OutputSample], object] | None = None  # else a token's piece is its text
        # Most events differ only in their piece. After a sample's first, they are filled into a frame.
        self._is_plain = not (self.with_logprobs or self.with_token_ids or self._running_usage)
        self._frames: list[list[bytes] | None] = [None] * len(samples)
        self._encode = msgspec.json.Encoder().encode

    @abstractmethod
    def full_choice(self, sample: OutputSample) -> dict[str, Any]: ...

    @abstractmethod
    def chunk_choice(self, sample: OutputSample, piece: Any) -> dict[str, Any]: ...

    @abstractmethod
    def plain_choice(self, piece: Any) -> dict[str, Any]:
        """A chunk's choice that has nothing but the piece."""

    def introductions(self, sample: OutputSample) -> list[dict[str, Any]]:
        """Chunks that must come before this sample's."""
        return []

    def usage_details(self) -> dict[str, Any]:
        """More fields of the final usage."""
        return {}

    def set_version(self, version: str) -> None:
        self._envelope["system_fingerprint"], self._frames = version, [None] * len(self.samples)

    def full_body(self) -> object:
        choices = [self._completed(s, self.full_choice(s), s.tokens) for s in self.samples]
        body = {**self._envelope, **self.first_fields, "choices": choices, "usage": self._usage()}
        if self.samples[0].timings is not None:
            body["timings"] = self.samples[0].timings
        return body

    def token_event(self, sample: OutputSample, text: str) -> bytes:
        piece = text if self.parse is None else self.parse(sample)
        frame = self._frames[sample.index]
        if frame is not None and sample.finish is None:
            return self._encode(piece).join(frame)
        tokens = sample.tokens[sample.newest :]
        chunk = self.chunk(self._completed(sample, self.chunk_choice(sample, piece), tokens))
        if self._running_usage:
            self._streamed_tokens += len(tokens)
            chunk["usage"] = self._counts(self._streamed_tokens)
        if sample.timings is not None:
            chunk["timings"] = sample.timings
        if self._is_plain and sample.finish is None:
            plain = event(self.chunk(self._completed(sample, self.plain_choice(SLOT), [])))
            self._frames[sample.index] = plain.split(b"\0")
        chunks = [*self.introductions(sample), chunk]
        chunks[0] |= self.first_fields
        self.first_fields = {}
        return b"".join(map(event, chunks))

    def closing_events(self) -> bytes:
        if not self._final_usage:
            return DONE
        return event({**self._envelope, "choices": [], "usage": self._usage()}) + DONE

    def chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        chunk: dict[str, Any] = {**self._envelope, "choices": [choice]}
        if self._final_usage:
            chunk["usage"] = None
        return chunk

    def _completed(self, sample: OutputSample, choice: dict[str, Any], tokens: list[int]) -> dict[str, Any]:
        choice = {"index": sample.index, "logprobs": None, "finish_reason": sample.finish, **choice}
        if sample.finish is not None:
            choice["matched_stop"] = sample.matched
        if self.with_token_ids:
            choice["token_ids"] = tokens
        return choice

    def _counts(self, generated: int) -> dict[str, Any]:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _usage(self) -> dict[str, Any]:
        # A prompt counts once. Its later samples reuse the first one's prefill, which is no cache hit.
        cached: dict[int, int] = {}
        for sample in self.samples:
            hit = sample.report.cached_tokens
            cached[sample.prompt_index] = min(hit, cached.get(sample.prompt_index, hit))
        counts = self._counts(sum(len(sample.tokens) for sample in self.samples))
        return {
            **counts,
            "prompt_tokens_details": {"cached_tokens": sum(cached.values())},
            **self.usage_details(),
        }
