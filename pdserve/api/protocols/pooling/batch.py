"""From a request's inputs to jobs that each give one vector, and the reply that collects those vectors."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.jobs import JobPlanner, Prompt, PromptSpec
from pdserve.api.protocols.pooling.schemas import PoolingOptions, TextPart
from pdserve.api.reply import HttpReply
from pdserve.api.schemas.requests import Options
from pdserve.common.card import EmbeddingCard
from pdserve.common.errors import Refused
from pdserve.common.request import Pooling

Vector = npt.NDArray[np.float32]

UNTRUNCATED_TOKENS = 1 << 18  # a text that will be truncated may have this many, or twice the context
LEAST_SHARED = 8  # tokens; a shorter common prefix is not worth waiting a step for


def text_of(given: str | TextPart, param: str) -> str:
    if isinstance(given, str):
        return given
    if given.text is None or given.image or given.video or given.content:
        raise Refused(400, f"`{param}` takes only text: images and video are not supported here.", param)
    return given.text


def embedding_card(planner: JobPlanner) -> EmbeddingCard:
    if (card := planner.model.card.embedding) is None:
        raise Refused(
            400, f"{planner.name} is not an embedding model: serve it with --is-embedding.", "model"
        )
    return card


def _common_prefix(lists: Sequence[list[int]]) -> int:
    first, last = min(lists), max(lists)  # what these two share, all do
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


class PoolingBatch:
    """Collects a request's prompts, and checks each as it comes, so that a bad request ends early."""

    def __init__(self, body: PoolingOptions, planner: JobPlanner) -> None:
        body.check()
        self._body = body
        self._planner = replace(planner, rooms=None)  # nothing is handed off, so no bootstrap room applies
        self._prompts: list[list[int]] = []
        self._total = 0
        longest, wanted = planner.longest_request, body.truncate_prompt_tokens
        self._limit = longest if wanted == -1 else min(wanted or 0, longest)  # 0: nothing is truncated

    def encode(self, text: str, add_special_tokens: bool = True, may_be_cut: bool = False) -> list[int]:
        """`add_special_tokens` is the default, which the request may override."""
        model, longest = self._planner.model, self._planner.longest_request
        if self._body.add_special_tokens is not None:
            add_special_tokens = self._body.add_special_tokens
        most = max(UNTRUNCATED_TOKENS, 2 * longest) if self._limit or may_be_cut else longest
        tokens = model.vocabulary.encode(text, add_special_tokens, most)
        if add_special_tokens and model.card.embedding and (end := model.card.embedding.end_token):
            tokens += model.vocabulary.ids_of([end]) - set(tokens[-1:])
        return tokens

    def add_input(self, given: Prompt, param: str, before: str = "", most_tokens: int = 0) -> None:
        """An embedding model's input. `before` is one of its named prompts."""
        if not isinstance(given, str):
            return self.add_framed(given, [], param)
        frame = self._encode_input("", before, False) if self._limit or most_tokens else []
        self.add_framed(self._encode_input(given, before, bool(most_tokens)), frame, param, most_tokens)

    def add_framed(self, tokens: list[int], frame: list[int], param: str, most_inside: int = 0) -> None:
        """`frame` is the prompt with an empty text: special tokens or a template, which truncation keeps."""
        planner, longest = self._planner, self._planner.longest_request
        planner.check_tokens(total := self._total + len(tokens), "prompt tokens")
        limit = min(filter(None, (self._limit, most_inside and len(frame) + most_inside)), default=0)
        if 0 < limit < len(tokens):
            tokens = self._truncated(tokens, frame, limit)
        if not tokens:
            raise Refused(400, f"`{param}` has an entry with no tokens.", param)
        if len(tokens) > longest:
            message = (
                f"An entry of `{param}` makes a prompt of {len(tokens)} tokens, but the maximum context "
                f"length is {longest} tokens: shorten it, or set `truncate_prompt_tokens` to -1."
            )
            raise Refused(400, message, param)
        planner.check_token_ids(tokens, param)
        self._prompts.append(tokens)
        self._total = total

    def samples(self, poolings: Iterable[Pooling]) -> list[OutputSample]:
        """One for each prompt that was added."""
        body, count = self._body, len(self._prompts)
        shared = _common_prefix(self._prompts) if count > 1 else 0
        shared = shared if shared >= LEAST_SHARED else 0
        adapters: Sequence[Any] = [body.lora_path] * count
        if isinstance(body.lora_path, list) and len(body.lora_path) == count:
            adapters = body.lora_path
        options = Options(
            max_tokens=0,
            temperature=0,
            repetition_penalty=1,
            ignore_eos=True,
            priority=body.priority,
            cache_salt=body.cache_salt,
            extra_key=body.extra_key,
        )
        change = msgspec.structs.replace
        specs = [
            PromptSpec(prompt, change(options, lora_path=adapter), pooling=change(pooling, shared=shared))
            for prompt, adapter, pooling in zip(self._prompts, adapters, poolings, strict=False)
        ]
        return self._planner.samples(specs)

    def _encode_input(self, text: str, before: str, may_be_cut: bool) -> list[int]:
        variables = embedding_card(self._planner).template_variables
        if variables is None or self._body.add_special_tokens is False:
            return self.encode(before + text, may_be_cut=may_be_cut)
        messages = [{"role": "system", "content": before}] if before else []
        messages.append({"role": "user", "content": text})
        rendered = self._planner.model.templates.render(messages, variables, continue_final=False)
        return self.encode(rendered, False, may_be_cut)

    def _truncated(self, tokens: list[int], frame: list[int], limit: int) -> list[int]:
        head = _common_prefix([tokens, frame])
        tail = _common_prefix([tokens[::-1], frame[head:][::-1]])
        if (room := limit - head - tail) < 1:
            message = (
                f"A limit of {limit} tokens leaves none for the text: the rest of the prompt has "
                f"{head + tail}."
            )
            raise Refused(400, message, "truncate_prompt_tokens")
        inside = tokens[head : len(tokens) - tail]
        kept = inside[-room:] if self._body.truncation_side == "left" else inside[:room]
        return tokens[:head] + kept + tokens[len(tokens) - tail :]


class PoolingReply(HttpReply):
    """It is never streamed."""

    def __init__(
        self, prefix: str, body: PoolingOptions, planner: JobPlanner, samples: Sequence[OutputSample]
    ) -> None:
        super().__init__(samples, streamed=False)
        self._rids = body.rid if isinstance(body.rid, list) else []
        given = body.rid if isinstance(body.rid, str) else None
        self.id = given or f"{prefix}-{body.request_id or planner.request_id}"
        self._fields: dict[str, Any] = {"id": self.id, "created": int(time.time()), "model": planner.name}

    def id_of(self, sample: OutputSample) -> str:
        return self._rids[sample.index] if sample.index < len(self._rids) else self.id

    def set_version(self, version: str) -> None:
        self._fields["system_fingerprint"] = version

    def token_event(self, sample: OutputSample, text: str) -> bytes:
        return b""

    async def before_end(self) -> None:
        if any(sample.finish == "abort" for sample in self.samples):
            raise Refused(400, "The request was aborted.")
        if len({sample.weight_version for sample in self.samples}) > 1:
            raise Refused(503, "The weights were updated between the request's inputs. Send it again.")

    def vectors(self) -> list[Vector]:
        return [np.frombuffer(sample.report.pooled, np.float32) for sample in self.samples]

    def envelope(self) -> dict[str, Any]:
        tokens = sum(len(sample.job.prompt) for sample in self.samples)
        details = {"cached_tokens": sum(sample.report.cached_tokens for sample in self.samples)}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
        timings = self.samples[0].timings
        return {**self._fields, "usage": usage, **({"timings": timings} if timings else {})}


def unit_length(vector: Vector) -> Vector:
    wide = vector.astype(np.float64)
    scaled: Vector = (wide / max(float(np.linalg.norm(wide)), 1e-12)).astype(np.float32)
    return scaled
