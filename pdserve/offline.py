"""Batches with no server: `from pdserve import LLM`. Requests take the same path as over HTTP."""

import contextlib
import dataclasses
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from pdserve.api.backend import Listener
from pdserve.api.config import ApiConfig
from pdserve.api.images.local import as_urls, fetched, with_url_parts
from pdserve.api.model import Model
from pdserve.api.output.generation import Generation
from pdserve.api.output.sample import Finish, OutputSample
from pdserve.api.prompting.chat_jobs import plan_conversation
from pdserve.api.prompting.jobs import JobPlanner, split_prompts
from pdserve.api.protocols.chat import complete_message, decode_chat, shows_reasoning
from pdserve.api.protocols.pooling.embeddings import EmbeddingReply
from pdserve.api.protocols.pooling.relevance import RerankReply
from pdserve.api.protocols.pooling.schemas import EmbeddingRequest, RerankRequest, ScoreRequest
from pdserve.api.protocols.pooling.scores import LabelScoresReply
from pdserve.api.protocols.sglang_generate import images_by_prompt, make_spec
from pdserve.api.schemas.requests import ChatRequest, SamplingParams, TokenId, TopCount, invalid
from pdserve.common.adapters import NAME_PATTERN, NAME_RULE
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import Refused, UsageError
from pdserve.common.request import Job, Logprob, Timings
from pdserve.engine.batch import generate
from pdserve.engine.engine import Engine, EngineSettings

T = TypeVar("T", bound=msgspec.Struct)
Params = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclasses.dataclass(frozen=True)
class Output:
    """One sample of one prompt."""

    prompt_index: int
    text: str
    token_ids: list[int]
    finish_reason: Finish | None
    prompt_token_ids: list[int]
    cached_tokens: int
    logprobs: list[Logprob]  # one for each of `token_ids`, if asked for
    prompt_logprobs: list[Logprob]  # from the prompt's second token on, if asked for
    message: dict[str, Any] | None = None  # from `chat`: as OpenAI's, with reasoning and tool calls


class _GenerateOptions(SamplingParams, kw_only=True):
    logprobs: TopCount | None = None
    score_prompt: bool = False


class _EngineBackend:
    """A backend whose jobs run when `run` is called, on the caller's thread."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []
        self._listeners: dict[str, Listener] = {}
        self._cancelled: set[str] = set()

    def start(self, jobs: Sequence[tuple[Job, Listener]]) -> None:
        self._jobs += [job for job, _ in jobs]
        self._listeners |= {job.id: listener for job, listener in jobs}

    def cancel(self, job_id: str, ending: str = "cancelled") -> None:
        self._listeners.pop(job_id, None)
        self._cancelled.add(job_id)

    def timings(self, job_id: str) -> Timings:
        return Timings()

    def run(self, engine: Engine) -> None:
        engine.enter_thread()
        deltas: Any = generate(engine, self._jobs, self._cancelled)
        with contextlib.closing(deltas):
            for job_id, delta in deltas:
                if listener := self._listeners.get(job_id):
                    listener(delta)


class LLM:
    """A model loaded in this process. `settings` are the worker's flags, as in `dtype="float32"`."""

    def __init__(self, model: str, **settings: Any) -> None:
        unlimited = dict.fromkeys(
            ("max_samples_per_request", "max_request_tokens", "max_images_per_request"), sys.maxsize
        )
        settings = {**unlimited, **settings, "model_path": str(model)}
        for name in settings.keys() & {"lora_paths", "lora_target_modules"}:
            settings[name] = _as_flag(settings[name])
        if settings.get("single_rank"):
            raise ValueError("`single_rank` gives meaningless replies, so it is only for benchmarks.")
        configs: list[Any] = []
        for kind in (ModelConfig, EngineConfig, ApiConfig, SpeculationConfig):
            names = [field.name for field in dataclasses.fields(kind) if field.name in settings]
            configs.append(_config(kind, {name: settings.pop(name) for name in names}))
        if settings:
            raise TypeError(f"LLM has no setting {next(iter(settings))!r}")
        self._engine = Engine(EngineSettings(configs[0], configs[1], configs[3]))
        self._model, self._api = Model(self._engine.card, configs[2]), configs[2]
        self._lock = threading.Lock()
        self._adapters = dict(self._engine.adapters.initial) if self._engine.adapters else {}

    def load_lora_adapter(self, lora_name: str, lora_path: str) -> None:
        """Let `lora_path=lora_name` choose this adapter, in place of any other. Raises ValueError."""
        if not (pool := self._engine.adapters):
            raise ValueError("Adapters are off: create the LLM with enable_lora=True.")
        if not re.match(NAME_PATTERN, lora_name):
            raise ValueError(f"`lora_name` takes {NAME_RULE}.")
        with self._lock, _as_value_error():
            self._set_adapters(self._adapters | {lora_name: pool.start_load(str(lora_path)).result()})

    def unload_lora_adapter(self, lora_name: str) -> None:
        with self._lock:
            if lora_name not in self._adapters:
                raise ValueError(f"No adapter {lora_name!r} is loaded.")
            self._set_adapters({name: each for name, each in self._adapters.items() if name != lora_name})

    def generate(
        self, prompts: str | Sequence[Any], params: Params = None, image_data: Any = None, **options: Any
    ) -> list[Output]:
        """Continue a text, a list of token ids, or a list of either. Each prompt's `n` outputs are adjacent.

        `options` apply to every prompt; `params` is more of them, or a list with one mapping for each prompt.
        `image_data` is as in /generate, and an image may also be a Pillow image, a file's bytes or a path.
        Raises ValueError, before any work, if a prompt or an option is not usable.
        """
        with self._planning() as planner:
            listed = msgspec.convert(prompts, str | list[TokenId | str | list[TokenId]])
            each = split_prompts(listed, "prompts") if listed != [] else []
            specs = []
            images = images_by_prompt(as_urls(image_data), len(each), each is listed or not each)
            for prompt, given, own in zip(each, _merged(params, options, len(each)), images, strict=True):
                wanted = _convert(given, _GenerateOptions)
                top = wanted.logprobs or 0 if wanted.score_prompt else wanted.logprobs
                specs.append(make_spec(prompt, wanted, None, top, 0 if wanted.score_prompt else -1, own))
            samples = fetched(planner.images, self._api, partial(planner.samples, specs))
        self._run(samples)
        return [_output(sample.prompt_index, sample) for sample in samples]

    def chat(self, conversations: Sequence[Any], params: Params = None, **options: Any) -> list[Output]:
        """Reply to a list of messages, or to a list of such lists, with the options of OpenAI's chat."""
        if conversations and isinstance(conversations[0], Mapping):
            conversations = [conversations]
        with self._planning() as planner:
            each = zip(conversations, _merged(params, options, len(conversations)), strict=True)
            bodies = [
                _convert({**given, "messages": with_url_parts(messages)}, ChatRequest)
                for messages, given in each
            ]
            plans = [partial(plan_conversation, decode_chat(body, self._model), planner) for body in bodies]
            replies = [fetched(planner.images, self._api, plan) for plan in plans]
        self._run([sample for samples in replies for sample in samples])
        return [
            _output(number, sample, complete_message(sample, shows_reasoning(bodies[number])))
            for number, samples in enumerate(replies)
            for sample in samples
        ]

    def embed(self, inputs: str | Sequence[Any], **options: Any) -> list[list[float]]:
        """A vector for a text, a list of token ids, or each in a list, with the options of /v1/embeddings."""
        if inputs == []:
            return []
        with self._planning() as planner:
            reply = EmbeddingReply(_convert({**options, "input": inputs}, EmbeddingRequest), planner)
        self._run(reply.samples)
        return [vector.tolist() for vector in reply.embeddings()]

    def score(
        self, query: str | Sequence[int], items: Sequence[Any], label_token_ids: Sequence[Any], **options: Any
    ) -> list[list[float]]:
        """For the query followed by each item, the probability of each label as the next token."""
        given = {**options, "query": query, "items": items, "label_token_ids": label_token_ids}
        with self._planning() as planner:
            reply = LabelScoresReply(_convert(given, ScoreRequest), planner)
        self._run(reply.samples)
        return reply.scores()

    def rerank(self, query: str, documents: Sequence[str], **options: Any) -> list[dict[str, Any]]:
        """The documents as mappings with `index`, `score` and `document`, the most relevant first."""
        with self._planning() as planner:
            body = _convert({**options, "query": query, "documents": documents}, RerankRequest)
            reply = RerankReply(body, planner)
        self._run(reply.samples)
        return reply.ranking()

    def _set_adapters(self, adapters: dict[str, bytes]) -> None:
        assert self._engine.adapters
        for digest in {*self._adapters.values()} - {*adapters.values()}:
            self._engine.adapters.drop(digest)
        self._adapters = adapters

    @contextlib.contextmanager
    def _planning(self) -> Iterator[JobPlanner]:
        planner = JobPlanner(
            self._model, self._api, self._engine.longest_request, "offline", adapters=self._adapters
        )
        with _as_value_error():
            yield planner
        for grammar in planner.grammars:
            self._model.grammars.check(grammar)

    def _run(self, samples: Sequence[OutputSample]) -> None:
        backend = _EngineBackend()
        generation = Generation(backend, samples, False, None, lambda: None)
        generation.start()
        with self._lock:
            if {sample.job.sampling.adapter for sample in samples} - {b"", *self._adapters.values()}:
                raise ValueError("Another thread has unloaded the adapter.")
            backend.run(self._engine)
        if generation.failed:
            failure = generation.failed[1]
            is_bad_image = failure.status == 400 and failure.message.startswith("Image ")
            raise (ValueError if is_bad_image else RuntimeError)(failure.message)


def _as_flag(value: Any) -> Any:
    """A list of words, or a mapping of names to paths, as its flag has it."""
    if isinstance(value, Mapping):
        value = [f"{name}={path}" for name, path in value.items()]
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _config(kind: Any, settings: dict[str, Any]) -> Any:
    """Build a settings class from keywords, with the checks of type and range that its flags have."""
    with _as_value_error():
        config = msgspec.convert(settings, kind)
    for field in dataclasses.fields(config):
        spec = field.metadata["setting"]
        if not spec.allows(getattr(config, field.name)):
            raise ValueError(f"`{field.name}` must be {spec.limits}.")
    return config


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        raise ValueError(invalid(error).message) from None
    except UsageError as error:
        raise ValueError(str(error)) from None
    except Refused as refused:
        raise ValueError(refused.message) from None


def _merged(params: Params, options: dict[str, Any], count: int) -> list[dict[str, Any]]:
    if params is None or isinstance(params, Mapping):
        return [{**options, **(params or {})}] * count
    if len(params) != count:
        raise ValueError(f"`params` has {len(params)} entries for {count} prompts.")
    return [{**options, **each} for each in params]


def _convert(options: dict[str, Any], kind: type[T]) -> T:
    """HTTP ignores unknown fields, but an unknown keyword here can only be a typo."""
    if unknown := options.keys() - set(kind.__struct_fields__):
        raise ValueError(f"There is no option {min(unknown)!r}.")
    return msgspec.json.decode(msgspec.json.encode(options), type=kind)


def _output(prompt_index: int, sample: OutputSample, message: dict[str, Any] | None = None) -> Output:
    return Output(
        prompt_index,
        sample.text if message is None else message["content"] or "",
        sample.tokens,
        sample.finish,
        sample.job.prompt,
        sample.report.cached_tokens,
        sample.logprobs,
        sample.prompt_logprobs,
        message,
    )
