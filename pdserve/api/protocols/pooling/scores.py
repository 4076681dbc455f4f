"""Scores as SGLang gives them: for a query and each item, the probabilities of some next tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pdserve.api.output.sample import OutputSample
from pdserve.api.prompting.jobs import JobPlanner, split_prompts
from pdserve.api.protocols.pooling.batch import PoolingBatch, PoolingReply
from pdserve.api.protocols.pooling.schemas import ScoreRequest
from pdserve.api.schemas.requests import MAX_LISTED_TOKENS
from pdserve.common.errors import Refused
from pdserve.common.request import Pooling

PARAM = "label_token_ids"


def label_poolings(given: Sequence[Any] | None, count: int, planner: JobPlanner) -> list[Pooling]:
    """`given` is one list of labels for all items, or a list for each."""
    if not given:
        raise Refused(400, f"`{PARAM}` is missing or empty: /tokenize gives the ids of labels.", PARAM)
    lists: list[Any] = split_prompts(list(given), PARAM)
    if isinstance(given[0], list) and len(lists) != count:
        raise Refused(400, f"`{PARAM}` has {len(lists)} lists for {count} items.", PARAM)
    for labels in lists:
        if len(labels) > MAX_LISTED_TOKENS:
            raise Refused(400, f"`{PARAM}` has {len(labels)} ids; the limit is {MAX_LISTED_TOKENS}.", PARAM)
        planner.check_token_ids(labels, PARAM)
    return [Pooling("labels", tuple(labels)) for labels in lists] * (count // len(lists))


def _plan(body: ScoreRequest, planner: JobPlanner) -> list[OutputSample]:
    batch, query = PoolingBatch(body, planner), body.query
    if planner.model.card.embedding:
        message = (
            f"{planner.name} is an embedding model, which has no LM head to score labels with: give "
            "`queries` and `documents` for cosine similarities."
        )
        raise Refused(400, message, "model")
    if query is None or body.items is None or body.items == []:
        raise Refused(400, "Give `query` and `items`, or `queries` and `documents`.", "items")
    if body.temperature not in (None, 1) and not body.apply_softmax:
        raise Refused(400, "`temperature` needs `apply_softmax`.", "temperature")
    items: list[Any] = [body.items] if isinstance(body.items, str) else body.items
    planner.check_count(len(items))
    poolings = label_poolings(body.label_token_ids, len(items), planner)
    frame = batch.encode(query) if isinstance(query, str) else query
    for item in items:
        if isinstance(item, str) != isinstance(query, str):
            raise Refused(400, "Give `query` and `items` both as text, or both as token ids.", "items")
        joined = item + query if body.item_first else query + item
        batch.add_framed(batch.encode(joined) if isinstance(joined, str) else joined, frame, "items")
    return batch.samples(poolings)


class LabelScoresReply(PoolingReply):
    def __init__(self, body: ScoreRequest, planner: JobPlanner) -> None:
        super().__init__("score", body, planner, _plan(body, planner))
        self._temperature = (body.temperature or 1.0) if body.apply_softmax else None
        self._with_logprobs = bool(body.return_token_logprobs)

    def scores(self) -> list[list[float]]:
        rows = [vector.astype(np.float64) for vector in self.vectors()]
        if self._temperature is None:
            return [np.exp(row).tolist() for row in rows]
        weights = [np.exp((row - row.max()) / self._temperature) for row in rows]
        return [(row / row.sum()).tolist() for row in weights]

    def full_body(self) -> object:
        logprobs = [vector.tolist() for vector in self.vectors()] if self._with_logprobs else None
        return {"object": "scoring", "scores": self.scores(), "token_logprobs": logprobs, **self.envelope()}
