"""The prompts that one worker has yet to answer for this router, and how far it has got with them."""

from collections.abc import Iterable
from typing import NamedTuple

from pdserve.common.messages import StepCost


class _Prompt(NamedTuple):
    tokens: int
    computed: int
    due: float | None  # for a deferred one

    @property
    def work(self) -> tuple[int, int]:
        """Tokens to compute, and pairs of a token and an earlier one to attend to."""
        left = max(0, self.tokens - self.computed)
        return left, left * (self.tokens + self.computed) // 2


def prompt_seconds(cost: StepCost, tokens: int, computed: int) -> float:
    return (tokens - computed) * (cost.token + cost.pair * (tokens + computed) / 2)


class Backlog:
    def __init__(self) -> None:
        self._urgent: dict[int, _Prompt] = {}  # both are by attempt
        self._deferred: dict[int, _Prompt] = {}
        self._tokens = self._pairs = 0  # the work of the urgent ones
        self._known_at = 0.0  # when the worker last showed its progress

    def add(self, attempt: int, tokens: int, cached: int, due: float | None, now: float) -> None:
        """With `due`, the prompt yields to those that are due sooner."""
        if not self._urgent:
            self._known_at = now
        self._set(attempt, _Prompt(tokens, cached, due))

    def remove(self, attempt: int, now: float) -> None:
        self._deferred.pop(attempt, None)
        if attempt in self._urgent:
            self._count(self._urgent.pop(attempt), -1)
            self._known_at = now

    def update(self, progress: Iterable[tuple[int, int]], now: float) -> None:
        for attempt, computed in progress:
            if prompt := self._urgent.get(attempt) or self._deferred.get(attempt):
                self._set(attempt, prompt._replace(computed=min(computed, prompt.tokens)))
                self._known_at = now

    def seconds(self, cost: StepCost, speed: float, due: float, now: float) -> float:
        """The work ahead of a new prompt. The first is taken to be under way, but never to be done."""
        work = sum(
            prompt_seconds(cost, *each[:2]) for each in self._deferred.values() if (each.due or 0) <= due
        )
        if self._urgent:
            first = prompt_seconds(cost, *next(iter(self._urgent.values()))[:2])
            work += self._tokens * cost.token + self._pairs * cost.pair
            work -= min((now - self._known_at) * speed, 0.9 * first)
        return work

    def _set(self, attempt: int, prompt: _Prompt) -> None:
        if prompt.due is not None:
            self._deferred[attempt] = prompt
            return
        if attempt in self._urgent:
            self._count(self._urgent[attempt], -1)
        self._urgent[attempt] = prompt
        self._count(prompt, 1)

    def _count(self, prompt: _Prompt, sign: int) -> None:
        tokens, pairs = prompt.work
        self._tokens, self._pairs = self._tokens + sign * tokens, self._pairs + sign * pairs
