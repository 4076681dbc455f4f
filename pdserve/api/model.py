"""Everything that the API builds from a model card."""

import asyncio

from pdserve.api.backend import Backend
from pdserve.api.prompting.grammar_check import GrammarCheck
from pdserve.api.prompting.templates import ChatTemplates
from pdserve.api.vocabulary import Vocabulary
from pdserve.common.card import ModelCard


class Model:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.vocabulary = Vocabulary(card)
        self.templates = ChatTemplates(card)
        self.grammars = GrammarCheck(card)


class CurrentModel:
    """The `Model` of the backend's card, which is unknown until a worker joins and may change later."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lock = asyncio.Lock()
        self._model: Model | None = None

    async def get(self) -> Model:
        if self._model is None or self._model.card is not self._backend.card:
            async with self._lock:
                card = self._backend.card
                if self._model is None or self._model.card != card:
                    self._model = await asyncio.to_thread(Model, card)
                self._model.card = card
        return self._model
