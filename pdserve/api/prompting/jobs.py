"""The one path from a parsed request to jobs. Whatever can never be served is refused here."""

import hashlib
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pdserve.api.config import ApiConfig
from pdserve.api.images.prompts import ImagePrompt, with_images
from pdserve.api.images.sources import RequestImages
from pdserve.api.model import Model
from pdserve.api.output.markers import MarkerScanner
from pdserve.api.output.sample import OutputSample
from pdserve.api.schemas.requests import Options
from pdserve.api.schemas.unsupported import refuse_unsupported
from pdserve.api.sglang_bootstrap import Rooms
from pdserve.api.vocabulary import Detokenizer
from pdserve.common.adapters import with_adapter
from pdserve.common.errors import Refused
from pdserve.common.grammar import check_length, require_tokenizer
from pdserve.common.hashing import cache_scope
from pdserve.common.request import Grammar, Job, Pooling, Sampling
from pdserve.common.tenants import Tenant

Prompt = str | list[int]
LogitBias = tuple[tuple[int, float], ...]
SEED_BITS = 63
SCAN_ITEMS = 1 << 16
MIN_TEMPERATURE = 1e-5  # dividing logits by less than this overflows, and picks the likeliest token anyway


@dataclass(frozen=True)
class PromptSpec:
    """One prompt with its sampling options."""

    prompt: Prompt
    options: Options
    default_max_tokens: int | None = None  # None: as many as fit
    add_special_tokens: bool = True
    logprobs: int | None = None
    score_prompt_from: int | None = None
    grammar: Grammar | None = None  # from something other than the options
    visible_tokens: frozenset[int] = frozenset()  # special tokens that a parser needs to see
    stop_token_ids: Sequence[int] = ()  # beside those of the options and the model
    repeats_prompt: bool = False  # each sample's reply includes the prompt
    pooling: Pooling | None = None  # it asks for a vector, and for no reply
    images: Sequence[str] = ()  # URLs, one for each of the model's markers in the prompt


def json_grammar(schema: str | dict[str, Any]) -> Grammar:
    return Grammar("json_schema", schema if isinstance(schema, str) else msgspec.json.encode(schema).decode())


def one_grammar(options: Options, other: Grammar | None) -> Grammar | None:
    """The options' grammar or `other`. There cannot be two."""
    given = [other] if other else []
    if options.json_schema not in (None, ""):
        given.append(json_grammar(options.json_schema or {}))
    if options.regex:
        given.append(Grammar("regex", options.regex))
    if options.ebnf:
        given.append(Grammar("ebnf", options.ebnf))
    if len(given) > 1:
        raise Refused(400, "Give one of response_format, structured_outputs, json_schema, regex and ebnf.")
    return given[0] if given else None


def split_prompts(value: str | list[Any], param: str) -> list[Prompt]:
    """A text, token ids, or a list of either, as a list of prompts."""
    if isinstance(value, str):
        return [value]
    kinds: set[type] = set()
    for start in range(0, len(value), SCAN_ITEMS):  # in slices, between which other threads can run
        kinds.update(map(type, value[start : start + SCAN_ITEMS]))
    if kinds <= {int}:
        return [value]
    if int in kinds:
        raise Refused(400, f"`{param}` mixes token ids with texts or lists.", param)
    return value


@dataclass(frozen=True)
class JobPlanner:
    """Plans one request. It does not touch the backend, so it can run on any thread."""

    model: Model
    config: ApiConfig
    longest_request: int
    request_id: str
    tenant: Tenant | None = None
    rooms: Rooms | None = None
    adapter: str = ""  # the one that `model` names
    adapters: Mapping[str, bytes] = field(default_factory=dict)  # the digests of those that it may use
    # The grammars of the planned jobs, each with the field to blame. The caller checks that they compile.
    grammars: dict[Grammar, str | None] = field(default_factory=dict)
    abandoned: threading.Event = field(default_factory=threading.Event)  # nobody waits for the plan any more
    images: RequestImages = field(default_factory=RequestImages)

    @property
    def name(self) -> str:
        """Of the model or the adapter, for the reply."""
        return self.adapter or self.model.card.name

    def check_tokens(self, count: int, what: str) -> None:
        """Call it after each prompt, with the total so far. It also ends the work on an abandoned request."""
        if self.abandoned.is_set():
            raise Refused(400, "The request was abandoned.")
        if count > (limit := self.config.max_request_tokens):
            raise Refused(400, f"The request has more than {limit} {what}: split it into several.")

    def check_count(self, samples: int) -> None:
        if samples > (limit := self.config.max_samples_per_request):
            raise Refused(
                400,
                f"The request asks for {samples} samples (prompts times n); the limit is {limit}. "
                "Send fewer, or raise --max-samples-per-request.",
            )

    def samples(self, specs: Sequence[PromptSpec]) -> list[OutputSample]:
        """Every spec's `n` samples, in order."""
        self.check_count(sum(spec.options.n or 1 for spec in specs))
        stem = f"{self.request_id}-{secrets.token_hex(6)}"  # a client may repeat its request id
        vocabulary = self.model.vocabulary
        samples: list[OutputSample] = []
        prompt_tokens = repeated = 0
        biases: dict[int, LogitBias] = {}  # by the id of the request's mapping, which its prompts share
        self.images.check([url for spec in specs for url in spec.images], self.model.card, self.config)
        for prompt_index, spec in enumerate(specs):
            if self.model.card.embedding and not spec.pooling:
                message = f"{self.name} is an embedding model, which does not generate: use /v1/embeddings."
                raise Refused(400, message, "model")
            options = spec.options
            refuse_unsupported(options)
            encoded = self.encode(spec, self.longest_request)
            prompt = self._checked(encoded.tokens, spec)
            if (shared := id(options.logit_bias)) not in biases:
                biases[shared] = self._logit_bias(options)
            sampling = self._sampling(spec, len(prompt), self._grammar(spec), biases[shared])
            sampling = with_adapter(sampling, self._adapter(options))
            sampling, files = encoded.scoped(sampling)
            prompt_tokens += len(prompt)
            repeated += _repeated_tokens(spec, len(prompt))
            self.check_tokens(prompt_tokens, "prompt tokens")
            self.check_tokens(repeated, "prompt tokens and prompt logprobs to return")
            stops = self._stop_strings(options)
            hidden = frozenset() if options.skip_special_tokens is False else vocabulary.special_ids
            hidden -= spec.visible_tokens
            keep_stop = bool(options.no_stop_trim or options.include_stop_str_in_output)
            scores_only = options.max_tokens == 0
            for number, seed in enumerate(_seeds(options.seed, options.n or 1)):
                index = len(samples)
                # Scoring a prompt bypasses the prefix cache, so the first sample does it for all.
                score_from = None if number else sampling.score_prompt_from
                own = msgspec.structs.replace(sampling, seed=seed, score_prompt_from=score_from)
                job = Job(f"{stem}-{index}", prompt, own)
                if self.rooms:
                    job = self.rooms.place(job, prompt_index, len(specs), number)
                job = msgspec.structs.replace(
                    job, card=self.model.card, tenant=self.tenant, image_files=files
                )
                text = Detokenizer(vocabulary, hidden)
                scanner = MarkerScanner(stops) if stops else None
                samples.append(OutputSample(job, index, prompt_index, text, scanner, keep_stop, scores_only))
                if number and sampling.score_prompt_from:
                    samples[index].scorer = samples[index - number]
        return samples

    def check_token_ids(self, tokens: Sequence[int], param: str) -> None:
        size = self.model.card.vocab_size
        if tokens and not (min(tokens) >= 0 and max(tokens) < size):
            bad = next(token for token in tokens if not 0 <= token < size)
            raise Refused(400, f"`{param}` has token id {bad}; this model's ids are 0 to {size - 1}.", param)

    def encode(self, spec: PromptSpec, limit: int) -> ImagePrompt:
        """The prompt's tokens, with those of its images. A text far beyond `limit` tokens is refused."""
        vocabulary, card = self.model.vocabulary, self.model.card

        def tokenize(text: str) -> list[int]:
            return vocabulary.encode(text, spec.add_special_tokens, limit)

        if not spec.images:
            return ImagePrompt(tokenize(spec.prompt) if isinstance(spec.prompt, str) else spec.prompt)
        files = self.images.read(spec.images, card, self.config)
        return with_images(spec.prompt, files, card, vocabulary, tokenize)

    def _checked(self, tokens: list[int], spec: PromptSpec) -> list[int]:
        if not tokens:
            raise Refused(400, "The prompt is empty.", "prompt")
        if len(tokens) >= self.longest_request + (1 if spec.pooling else 0):
            raise self._too_long(
                f"The prompt has {len(tokens)} tokens, which leaves none for a reply", "prompt"
            )
        self.check_token_ids(tokens, "prompt")
        return tokens

    def _too_long(self, problem: str, param: str) -> Refused:
        limit = f"the maximum context length is {self.longest_request} tokens"
        if self.longest_request < self.model.card.context_length:
            limit += ", which is what the KV pool holds"
        return Refused(400, f"{problem}: {limit}.", param)

    def _max_tokens(self, spec: PromptSpec, prompt_length: int) -> int:
        room = self.longest_request - prompt_length
        wanted, least = spec.options.max_tokens, spec.options.min_tokens or 0
        if wanted is None:
            wanted = min(room, max(spec.default_max_tokens or room, least))
        if wanted > room:
            raise self._too_long(
                f"The prompt has {prompt_length} tokens and max_tokens is {wanted}", "max_tokens"
            )
        if least > wanted:
            raise Refused(
                400, f"`min_tokens` is {least}, but at most {wanted} can be generated.", "min_tokens"
            )
        return max(wanted, 1)

    def _sampling(
        self, spec: PromptSpec, prompt_length: int, grammar: Grammar | None, bias: LogitBias
    ) -> Sampling:
        options, card = spec.options, self.model.card
        defaults = card.sampling_defaults if self.config.sampling_defaults == "model" else {}

        def chosen(name: str, neutral: float) -> float:
            value = getattr(options, name)
            return float(defaults.get(name, neutral) if value is None else value)

        self.check_token_ids(options.stop_token_ids or (), "stop_token_ids")
        eos = [token for token in card.eos_token_ids if token < card.vocab_size and not options.ignore_eos]
        temperature, top_p, top_k = chosen("temperature", 1), chosen("top_p", 1), int(chosen("top_k", 0))
        greedy = temperature < MIN_TEMPERATURE or top_p < MIN_TEMPERATURE or top_k == 1
        score_from = spec.score_prompt_from
        return Sampling(
            max_tokens=self._max_tokens(spec, prompt_length),
            temperature=0.0 if greedy else temperature,
            top_k=0 if greedy or not 0 < top_k < card.vocab_size else top_k,
            top_p=1.0 if greedy else top_p,
            min_p=0.0 if greedy else chosen("min_p", 0),
            stop_token_ids=frozenset((*eos, *spec.stop_token_ids, *(options.stop_token_ids or ()))),
            min_tokens=options.min_tokens or 0,
            frequency_penalty=options.frequency_penalty or 0.0,
            presence_penalty=options.presence_penalty or 0.0,
            repetition_penalty=chosen("repetition_penalty", 1),
            logit_bias=bias,
            grammar=grammar,
            logprobs=spec.logprobs,
            score_prompt_from=score_from if score_from is not None and score_from < prompt_length else None,
            priority=self._priority(options.priority),
            has_siblings=(options.n or 1) > 1,
            pooling=spec.pooling,
            cache_scope=cache_scope(
                self.tenant.name if self.tenant else None, options.cache_salt, options.extra_key
            ),
        )

    def _adapter(self, options: Options) -> bytes:
        given = options.lora_path
        names = {name or self.adapter for name in (given if isinstance(given, list) else [given]) or [None]}
        if len(names) > 1 or given is True:
            raise Refused(400, "`lora_path` takes one name here, and a list only on /generate.", "lora_path")
        name = str(names.pop())
        if name and name not in self.adapters:
            message = f"`lora_path` is {name!r}, which is not the name of a loaded adapter."
            raise Refused(404 if self.adapters else 400, message, "lora_path")
        return self.adapters[name] if name else b""

    def _priority(self, wanted: int | None) -> int:
        if self.tenant is None:
            return wanted or 0
        most = self.tenant.max_priority
        if wanted is not None and wanted > most:
            raise Refused(
                403, f"This key's highest priority is {most}, and the request has {wanted}.", "priority"
            )
        return min(0, most) if wanted is None else wanted

    def _logit_bias(self, options: Options) -> LogitBias:
        bias = options.logit_bias or {}
        self.check_token_ids(list(bias), "logit_bias")
        return tuple(sorted(bias.items()))

    def _stop_strings(self, options: Options) -> list[str]:
        given = [options.stop] if isinstance(options.stop, str) else options.stop or []
        stops = [stop for stop in given if stop]
        if stops and self.model.card.tokenizer_json is None:
            raise Refused(400, "This model is served without a tokenizer: use `stop_token_ids`.", "stop")
        return stops

    def _grammar(self, spec: PromptSpec) -> Grammar | None:
        if (grammar := one_grammar(spec.options, spec.grammar)) is None:
            return None
        param = self.grammars.setdefault(grammar, None if spec.grammar else grammar.kind)
        try:
            require_tokenizer(self.model.card)
            check_length(grammar)
        except ValueError as error:
            raise Refused(400, str(error), param) from None
        return grammar


def _repeated_tokens(spec: PromptSpec, prompt_length: int) -> int:
    """How many of the prompt's tokens, and of their alternatives, the spec's replies will list."""
    listed = prompt_length if spec.repeats_prompt else 0
    if spec.score_prompt_from is not None:
        listed = max(0, prompt_length - spec.score_prompt_from) * (1 + (spec.logprobs or 0))
    return listed * (spec.options.n or 1)


def _seeds(seed: int | None, count: int) -> list[int]:
    """The first sample keeps the request's seed, so it is the reply that n = 1 would give."""
    first = secrets.randbits(SEED_BITS) if seed is None else seed % (1 << SEED_BITS)
    digests = (hashlib.blake2b(b"%d/%d" % (first, i), digest_size=8).digest() for i in range(1, count))
    return [first, *(int.from_bytes(digest) >> 1 for digest in digests)]
