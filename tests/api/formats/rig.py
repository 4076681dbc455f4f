"""A model's front end with no server and no engine. scripts/check-formats uses it too."""

import functools
import json
import random
from dataclasses import dataclass, field

import jsonschema
import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from pdserve.api.config import ApiConfig
from pdserve.api.conversation import Conversation, PastCall, Turn
from pdserve.api.formats import ALL_FORMATS
from pdserve.api.model import Model
from pdserve.api.output.events import ArgumentsDelta, CallStart, ReasoningDelta, TextDelta
from pdserve.api.prompting.chat_jobs import plan_conversation
from pdserve.api.prompting.jobs import JobPlanner
from pdserve.api.prompting.rendering import render_prompt
from pdserve.api.schemas.requests import Function
from pdserve.common.card import ModelCard
from pdserve.common.grammar import GrammarCompiler, index_vocabulary

EOS = 0
QUESTION = Turn("user", "What is the weather?")
PLACE = {
    "type": "object",
    "properties": {"lat": {"type": "number"}, "near": {"type": "array", "items": {"$ref": "#/$defs/place"}}},
    "required": ["lat"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/place"},
        "unit": {"enum": ["C", "F"]},
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}
TOOLS = [Function("weather", "The forecast.", WEATHER), Function("now")]
ARGUMENTS = {
    "city": 'São "Paulo"\n  <b>{1}\\',
    "days": 3,
    "exact": True,
    "note": None,
    "place": {"lat": -1.5, "near": [{"lat": 2}]},
    "unit": "C",
    "zip": "12345",
}


@dataclass
class Said:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # of [name, arguments as text]

    @classmethod
    def of(cls, events):
        said = cls()
        for event in events:
            if isinstance(event, ReasoningDelta):
                said.reasoning += event.text
            elif isinstance(event, TextDelta):
                said.text += event.text
            elif isinstance(event, CallStart):
                said.calls.append([event.name, ""])
            elif isinstance(event, ArgumentsDelta):
                said.calls[-1][1] += event.text
        return said

    @property
    def values(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    def as_history(self):
        calls = [PastCall(name, text, f"call{number:05}") for number, (name, text) in enumerate(self.calls)]
        results = [Turn("tool", "Sunny.", call_id=call.id) for call in calls]
        return [Turn("assistant", self.text, self.reasoning or None, calls), *results]


@functools.cache
def make_tokenizer(special):
    """Single bytes; and if `special`, every family's markers as special tokens."""
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    markers = {"<eos>"}
    for each in ALL_FORMATS if special else ():
        tags = [tag for tag in (each.think_open, each.think_close) if not any(m in tag for m in each.markers)]
        markers |= {*each.markers, *each.stop_markers, *tags}
    tokenizer.add_special_tokens([AddedToken(marker, special=True) for marker in sorted(markers)])
    return tokenizer


class FrontEnd:
    def __init__(self, template, special=True, model_type="llama", **settings):
        self.tokenizer = make_tokenizer(special)
        card = ModelCard(
            *("model", "model", "model", model_type, [], self.tokenizer.get_vocab_size(), 1 << 20, [EOS], {}),
            tokenizer_json=self.tokenizer.to_str(),
            chat_templates={"default": template} if template else {},
            special_tokens={"bos_token": "<bos>", "eos_token": "<eos>"},
        )
        self.config = ApiConfig(**settings)
        self.model = Model(card, self.config)
        self.format = self.model.formats(True).calls

    @functools.cached_property
    def _compiler(self):
        return GrammarCompiler(index_vocabulary(self.model.card))

    def prompt(self, turns, **request):
        return render_prompt(Conversation(turns=turns, **{"tools": TOOLS, **request}), self.model)

    def sample(self, turns=(QUESTION,), **request):
        conversation = Conversation(turns=[*turns], **{"tools": TOOLS, **request})
        return plan_conversation(conversation, JobPlanner(self.model, self.config, 1 << 20, "request"))[0]

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def read_tokens(self, tokens, **request):
        """As the router reads a reply, hiding the special tokens that no parser has asked for."""
        sample = self.sample(**request)
        for token in [*tokens, EOS]:
            sample.add(token, None, "stop" if token in sample.job.sampling.stop_token_ids else None)
            if sample.finish:
                return Said.of(sample.take_events())

    def read(self, text, **request):
        return self.read_tokens(self.encode(text), **request)

    def read_chunks(self, chunks, **request):
        reader = self.sample(**request).reader
        for chunk in chunks:
            reader.answer(reader.split(chunk, None), False)
        reader.answer(reader.split("", "stop"), True)
        return Said.of(reader.pieces)

    def matcher(self, **request):
        return self._compiler.compile(self.sample(**request).job.sampling.grammar)

    def accepts(self, text, **request):
        matcher, tokens = self.matcher(**request), self.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walks(self, count, **request):
        """Random sentences of the request's grammar, as tokens."""
        start, chance = self.matcher(**request), random.Random(0)
        size = self.tokenizer.get_vocab_size()
        # Favouring what closes a value keeps the walks short, and makes partial markers common.
        weights = np.ones(size)
        weights[self.encode('"]},0/<\n')] = 30
        weights[[EOS, *range(257, size)]] = 30
        layout = getattr(self.format, "layout", None)
        closers = [
            "</think>",
            "<|end|>",
            '<|"|>',
            getattr(layout and layout.arguments, "value_close", "</think>"),
        ]
        closers = [self.encode(space + closer) for closer in closers for space in ("", "\n")]
        while count:
            matcher, tokens = start.deep_copy(), []
            while len(tokens) < 3000:
                closer = chance.choice(closers)
                if chance.random() < 0.3 and matcher.validate_tokens(closer) == len(closer):
                    chosen = closer
                else:
                    bits = np.unpackbits(
                        np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"
                    )
                    assert not matcher.is_error(), (matcher.get_error(), self.tokenizer.decode(tokens, False))
                    bits[EOS] = matcher.is_accepting()  # as the engine has it
                    allowed = np.flatnonzero(bits[:size])
                    chosen = chance.choices(allowed.tolist(), weights[allowed].tolist())
                if chosen == [EOS]:
                    break
                assert matcher.consume_tokens(chosen), matcher.get_error()
                tokens += chosen
            else:
                raise AssertionError(f"the walk does not end: {self.tokenizer.decode(tokens, False)}")
            count -= 1
            yield tokens

    def check_walks(self, count, tools=TOOLS, **request):
        """Whatever the grammar of forced calls allows must be read as valid calls, and nothing else."""
        request = {"tools": tools, "tool_choice": "required", **request}
        schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in tools}
        for tokens in self.walks(count, **request):
            said, text = self.read_tokens(tokens, **request), self.tokenizer.decode(tokens, False)
            assert said.calls and not said.text, (text, said)
            for name, arguments in said.values:
                validator = jsonschema.Draft202012Validator(
                    schemas[name], format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
                )
                assert validator.is_valid(arguments), (text, arguments)
