"""Everything that the API builds from a model card."""

import asyncio

from pdserve.api.backend import Backend
from pdserve.api.config import ApiConfig
from pdserve.api.formats import ChosenFormats, choose_formats
from pdserve.api.formats.base import ModelClues
from pdserve.api.prompting.grammar_check import GrammarCheck
from pdserve.api.prompting.templates import ChatTemplates
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.card import ModelCard


class Model:
    def __init__(self, card: ModelCard, config: ApiConfig | None = None) -> None:
        config = config or ApiConfig()
        self.card = card
        self.vocabulary = Vocabulary(card)
        self.grammars = GrammarCheck(card)
        sources = {"default": config.chat_template_text} if config.chat_template else card.chat_templates
        if not sources and (fallback := self._choose("", config).calls.fallback_template):
            sources = {"default": fallback}
        self.templates = ChatTemplates(card, sources)
        self._formats = {
            with_tools: self._choose(self.templates.source(with_tools), config)
            for with_tools in (False, True)
        }

    def formats(self, with_tools: bool) -> ChosenFormats:
        """A checkpoint may have a template of its own for requests with tools."""
        return self._formats[with_tools]

    def can_reason(self, with_tools: bool) -> bool:
        formats = self.formats(with_tools)
        switches = ("reasoning_effort", "enable_thinking")
        return formats.reasoning is not None or any(name in formats.clues.template for name in switches)

    def _choose(self, template: str, config: ApiConfig) -> ChosenFormats:
        clues = ModelClues(template, self.card.model_type, self.card.architectures, self._has_token)
        return choose_formats(clues, config.tool_call_parser, config.reasoning_parser)

    def _has_token(self, name: str) -> bool:
        return self.card.tokenizer_json is not None and bool(self.vocabulary.ids_of([name]))


class Models:
    """The `Model` of each card that is served. Cards come and go with the workers."""

    def __init__(self, backend: Backend, config: ApiConfig) -> None:
        self._config = config
        self._backend = backend
        self._lock = asyncio.Lock()
        self._models: list[Model] = []

    async def get(self, card: ModelCard) -> Model:
        for model in self._models:
            if model.card is card:
                return model
        async with self._lock:
            served = [each.card for each in self._backend.served()]
            self._models = [model for model in self._models if model.card in served]
            if (equal := next((model for model in self._models if model.card == card), None)) is None:
                self._models.append(equal := await asyncio.to_thread(Model, card, self._config))
            equal.card = card
            return equal
