"""/generate, SGLang's native route."""

import asyncio
import time
from collections import defaultdict
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response

from pdserve.api.output.generation import Generation
from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.jobs import JobPlanner, Prompt, PromptSpec, split_prompts
from pdserve.api.protocols.pooling.embeddings import EmbeddingReply
from pdserve.api.protocols.pooling.schemas import EmbeddingRequest
from pdserve.api.reply import SLOT, HttpReply, error_body, event, finite
from pdserve.api.routes import ApiProtocol, front_end, generate_reply, json_response
from pdserve.api.schemas import replies
from pdserve.api.schemas.requests import MISPLACED, GenerateRequest, SamplingParams
from pdserve.api.schemas.unsupported import refuse_unsupported
from pdserve.common.errors import Refused
from pdserve.common.request import Failure, Logprob

T = TypeVar("T")
DEFAULT_MAX_TOKENS = 128
HEALTH_TIMEOUT = 20.0
PROTOCOL = ApiProtocol()


def _prompts(body: GenerateRequest) -> tuple[list[Prompt], bool]:
    """The prompts, and whether they came as a batch."""
    if body.text is not None and body.input_ids is None:
        return split_prompts(body.text, "text"), isinstance(body.text, list)
    if body.input_ids is not None and body.text is None:
        is_batch = bool(body.input_ids) and isinstance(body.input_ids[0], list)
        return split_prompts(body.input_ids, "input_ids"), is_batch
    raise Refused(400, "Give either `text` or `input_ids`.", "text")


def _each(value: T | list[T], count: int, param: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise Refused(400, f"`{param}` has {len(value)} entries for {count} prompts.", param)
    return value


def images_by_prompt(given: str | list[Any] | None, count: int, is_batch: bool) -> list[list[str]]:
    """One prompt may have a list of images. In a batch, a list has each prompt's image or list of them."""
    each = _each(given or None, count, "image_data") if is_batch else [given]
    listed = [[own] if isinstance(own, str) else own or [] for own in each]
    if not all(isinstance(url, str) for own in listed for url in own):
        raise Refused(400, "`image_data` is a string or a list of strings for each prompt.", "image_data")
    return listed


def make_spec(
    prompt: Prompt,
    params: SamplingParams,
    priority: int | None,
    top: int | None,
    start: int,
    images: list[str],
) -> PromptSpec:
    if params.response_format:
        raise Refused(400, "`response_format` is for OpenAI's routes: use `json_schema`.", "response_format")
    renamed = {
        "max_tokens": None if params.max_new_tokens is msgspec.UNSET else params.max_new_tokens,
        "min_tokens": params.min_new_tokens,
        "seed": params.sampling_seed,
        "priority": priority,
    }
    given = {key: value for key, value in renamed.items() if value is not None}
    return PromptSpec(
        prompt,
        msgspec.structs.replace(params, **given),
        None if params.max_new_tokens is None else DEFAULT_MAX_TOKENS,
        logprobs=top,
        score_prompt_from=start + 1 if top is not None and start >= 0 else None,
        images=images,
    )


class _Written:
    """A sample's growing fields as JSON. Events are cumulative, and must not encode them all again."""

    def __init__(self) -> None:
        self.count = 0
        self.text = bytearray()
        self.ids = bytearray()
        self.logprobs = bytearray()
        self.tops = bytearray()
        self.frame: bytes | None = None
        self.prompt_fields: dict[str, msgspec.Raw] | None = None


def _as_list(items: bytearray) -> msgspec.Raw:
    return msgspec.Raw(b"[" + items[1:] + b"]")  # each item was written with a comma before it


class GenerateReply(HttpReply):
    def __init__(self, body: GenerateRequest, planner: JobPlanner) -> None:
        self._began = time.monotonic()
        refuse_unsupported(body)
        for name in MISPLACED:
            if getattr(body, name) is not None:
                raise Refused(400, f"`{name}` is not read here: give options in `sampling_params`.", name)
        prompts, is_batch = _prompts(body)
        count = len(prompts)
        planner.check_count(count)
        params: list[SamplingParams] = _each(
            body.sampling_params or SamplingParams(), count, "sampling_params"
        )
        for name in ("cache_salt", "extra_key", "lora_path"):
            salts = zip(params, _each(getattr(body, name) or None, count, name), strict=True)
            params = [msgspec.structs.replace(each, **{name: salt}) if salt else each for each, salt in salts]
        scored: list[bool] = _each(body.return_logprob or False, count, "return_logprob")
        tops: list[int] = _each(body.top_logprobs_num or 0, count, "top_logprobs_num")
        start = -1 if body.logprob_start_len is None else body.logprob_start_len
        self._starts: list[int] = _each(start, count, "logprob_start_len")
        self._rids: list[str] = _each(body.rid or "", count, "rid")
        images = images_by_prompt(body.image_data, count, is_batch)
        specs = [
            make_spec(
                prompts[i],
                params[i],
                body.priority,
                tops[i] if scored[i] else None,
                self._starts[i],
                images[i],
            )
            for i in range(count)
        ]
        super().__init__(planner.samples(specs), bool(body.stream))
        self._is_batch = is_batch or len(self.samples) > 1
        self._vocabulary = planner.model.vocabulary
        self._rooms = planner.rooms
        self._weight_version = planner.model.card.version_name
        self._with_text = bool(body.return_text_in_logprobs)
        self._written: defaultdict[int, _Written] = defaultdict(_Written)
        self._encode = msgspec.json.Encoder().encode

    def id_of(self, sample: OutputSample) -> str:
        return self._rids[sample.prompt_index] or sample.job.id

    def set_version(self, version: str) -> None:
        self._weight_version = version
        for written in self._written.values():
            written.frame = None

    def full_body(self) -> object:
        results = [self._result(sample) for sample in self.samples]
        return results if self._is_batch else results[0]

    def token_event(self, sample: OutputSample, text: str) -> bytes:
        written = self._written[sample.index]
        if written.frame is None or sample.finish is not None:
            result = self._result(sample)
            if sample.job.sampling.logprobs is None:
                written.frame = self._frame(result)
            return event(result)
        written.text += self._encode(text)[1:-1]
        written.ids += b",%d" % sample.tokens[-1]
        written.count += 1
        return written.frame % (written.text, written.ids[1:], written.count)

    def _frame(self, result: dict[str, Any]) -> bytes:
        """A format for the later events of a sample, which differ only in text, ids and their count."""
        meta = {**result["meta_info"], "completion_tokens": SLOT}
        parts = event({**result, "text": SLOT, "output_ids": SLOT, "meta_info": meta}).replace(b"%", b"%%")
        return b'%b"%%b"%b[%%b]%b%%d%b' % tuple(parts.split(b"\0"))

    def failure_event(self, sample: OutputSample, failure: Failure) -> bytes:
        result = self._result(sample)
        reason = {"type": "abort", "message": failure.message, "status_code": failure.status}
        result["meta_info"]["finish_reason"] = reason
        return event(result | error_body(failure.status, failure.message))

    def _result(self, sample: OutputSample) -> dict[str, Any]:
        written = self._written[sample.index]
        written.text += self._encode("".join(sample.pieces[written.count :]))[1:-1]
        for token in sample.tokens[written.count :]:
            written.ids += b",%d" % token
        meta: dict[str, Any] = {
            "id": self.id_of(sample),
            "finish_reason": None,
            "prompt_tokens": len(sample.job.prompt),
            "completion_tokens": len(sample.tokens),
            "cached_tokens": sample.report.cached_tokens,
            "weight_version": sample.weight_version or self._weight_version,
        }
        if sample.job.sampling.logprobs is not None:
            meta |= self._logprob_fields(sample, written)
        written.count = len(sample.tokens)
        text = msgspec.Raw(b'"' + written.text + b'"')
        result: dict[str, Any] = {"text": text, "output_ids": _as_list(written.ids), "meta_info": meta}
        if self._is_batch and self.streamed:
            result["index"] = sample.index
        if sample.finish is not None:
            causes: dict[str, dict[str, object]] = {
                "stop": {"matched": sample.matched},
                "length": {"length": len(sample.tokens)},
                "abort": {"message": "The request was aborted.", "status_code": None},
            }
            meta["finish_reason"] = {"type": sample.finish, **causes[sample.finish]}
            meta["e2e_latency"] = time.monotonic() - self._began
            if sample.timings is not None:
                result["timings"] = sample.timings
        return result

    def _logprob_fields(self, sample: OutputSample, written: _Written) -> dict[str, msgspec.Raw]:
        with_tops = bool(sample.job.sampling.logprobs)
        start = written.count
        for token, score in zip(sample.tokens[start:], sample.logprobs[start:], strict=True):
            written.logprobs += b"," + self._encode(self._entry(token, score.value))
            written.tops += b"," + self._encode(self._top(score))
        if written.prompt_fields is None:
            written.prompt_fields = self._prompt_fields(sample, with_tops)
        fields = {**written.prompt_fields, "output_token_logprobs": _as_list(written.logprobs)}
        if with_tops:
            fields["output_top_logprobs"] = _as_list(written.tops)
        return fields

    def _prompt_fields(self, sample: OutputSample, with_tops: bool) -> dict[str, msgspec.Raw]:
        """As in SGLang, the token at `logprob_start_len` is listed with no score."""
        start = self._starts[sample.prompt_index]
        tokens = sample.job.prompt[start:] if start >= 0 else []
        # A job that failed in prefill has no scores.
        pairs = list(zip(tokens, [None, *sample.prompt_logprobs], strict=False))
        fields: dict[str, object] = {
            "input_token_logprobs": [self._entry(token, s.value if s else None) for token, s in pairs]
        }
        if self._rooms and self._rooms.withholds_prompt_logprobs(sample.job):
            fields["input_token_logprobs"] = []
        if with_tops:
            fields["input_top_logprobs"] = [score and self._top(score) for _, score in pairs]
        return {name: msgspec.Raw(self._encode(value)) for name, value in fields.items()}

    def _top(self, score: Logprob) -> list[object]:
        return [self._entry(token, value) for token, value in score.top]

    def _entry(self, token: int, value: float | None) -> object:
        text = self._vocabulary.token_bytes(token).decode(errors="replace") if self._with_text else None
        return None if value is None else finite(value), token, text


@PROTOCOL.route(
    "POST", "/generate", GenerateRequest, replies.Generated | list[replies.Generated], generates=True
)
async def generate(request: Request) -> Response:
    """SGLang's native route. A stream's text, ids and logprobs are cumulative."""
    return await generate_reply(request, GenerateRequest, GenerateReply)


@PROTOCOL.route("GET", "/health_generate")
async def health_generate(request: Request, model: str | None = None) -> Response:
    """200 once two tokens have really been generated, the second by a decode worker; otherwise 503."""
    front = front_end(request)
    planner = await front.planner(request, model or front.default_name(request))
    priority = planner.tenant.max_priority if planner.tenant else 1 << 30
    params = SamplingParams(max_new_tokens=2, temperature=0, ignore_eos=True, priority=priority)
    probe: HttpReply
    if planner.model.card.embedding:
        probe = EmbeddingReply(EmbeddingRequest(input=[0], priority=priority), planner)
    else:
        probe = GenerateReply(GenerateRequest(input_ids=[0], sampling_params=params), planner)
    probe.samples[0].job = msgspec.structs.replace(probe.samples[0].job, is_probe=True)
    ended = asyncio.Event()
    generation = Generation(front.backend, probe.samples, False, None, ended.set)
    try:
        generation.start()
        await asyncio.wait_for(ended.wait(), HEALTH_TIMEOUT)
    except Refused as refused:
        raise Refused(503, refused.message) from None
    except TimeoutError:
        raise Refused(503, f"No reply was generated in {HEALTH_TIMEOUT:.0f} s.") from None
    finally:
        generation.cancel()
    if generation.failed:
        raise Refused(503, generation.failed[1].message)
    return json_response({"status": "ok"})
