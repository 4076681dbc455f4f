"""The same requests on two engines, one of which speculates. They alternate, so noise affects both alike."""

import ast
import inspect
import pydoc_data.topics
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from pdserve.api.prompting.templates import ChatTemplates
from pdserve.api.vocabulary import Vocabulary
from pdserve.bench.heap import frozen_heap
from pdserve.common.card import ModelCard
from pdserve.common.errors import UsageError
from pdserve.common.request import Job, Sampling
from pdserve.engine.batch import generate
from pdserve.engine.engine import Engine

FORMAT_VERSION = 1
PROMPT_TOKENS = 128  # of the random prompts
NOISE_TEMPERATURE = 1e4  # so random that n-gram drafts never match

# Texts come from Python itself: functions of its library, and passages of its language reference.
EDITS = (
    ("Rewrite this function with the variable `lo` renamed to `low`.", "bisect", "bisect_left"),
    ("Rewrite this function with type hints added.", "colorsys", "rgb_to_hsv"),
    ("Rewrite this function without its comments.", "heapq", "_siftup"),
    ("Fix any bugs in this function, and give the whole function.", "posixpath", "join"),
)
QUOTES = (
    ("Correct the spelling and grammar of this text.", "truth"),
    ("Repeat this text word for word.", "while"),
    ("Quote the sentences of this text that mention a loop.", "break"),
    ("Rewrite this text, replacing each double quote with a single quote.", "return"),
)
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that tells whether a number is prime.",
    "What should I cook for six people on a small budget?",
)


@dataclass
class Comparison:
    workload: str
    unit: str
    plain: float
    speculative: float
    ratio: float  # of the two figures
    turn_ratios: list[float]
    accept_length: float | None
    identical: bool  # the two engines gave the same tokens


class _Turn:
    """One engine's work on one batch."""

    def __init__(self, engine: Engine, jobs: list[Job]) -> None:
        engine.scheduler.cache.flush()
        self.replies: dict[str, list[int]] = {job.id: [] for job in jobs}
        self.tokens = 0
        self.waits: list[float] = []  # seconds, for each delta
        self._waits_by_step: dict[int, list[float]] = defaultdict(list)
        self._deltas, self._counters = generate(engine, jobs), engine.scheduler.counters

    @property
    def full_steps(self) -> list[float]:
        """The seconds of each step that gave every request a token."""
        return [sum(waits) for waits in self._waits_by_step.values() if len(waits) == len(self.replies)]

    def advance(self) -> bool:
        """Take one delta, if there is another."""
        start = time.perf_counter()
        item = next(self._deltas, None)
        self.waits.append(time.perf_counter() - start)
        if item:
            self._waits_by_step[self._counters.steps].append(self.waits[-1])
            self.replies[item[0]] += item[1].tokens
            self.tokens += len(item[1].tokens)
        return item is not None


class SpeculationBench:
    def __init__(self, plain: Engine, speculative: Engine, tokens: int, repeats: int) -> None:
        assert speculative.scheduler.drafts
        self._engines, self._scheduler = (plain, speculative), speculative.scheduler
        self._drafts = speculative.scheduler.drafts
        self._tokens, self._repeats = tokens, repeats
        self._random = np.random.default_rng(0)

    @frozen_heap()
    def run(self, workload: str, round_rows: int = 1) -> Comparison:
        if workload == "round":
            policy, self._drafts.policy = self._drafts.policy, None  # so that every step drafts
            try:
                return self._compare(
                    workload, [self._random_jobs(round_rows, 0.0) for _ in range(self._repeats)]
                )
            finally:
                self._drafts.policy = policy
        if workload in ("edit", "chat"):
            texts = _edit_prompts() if workload == "edit" else QUESTIONS
            batches = [[job] for job in _chat_jobs(self._engines[0].card, list(texts), self._tokens)]
            return self._compare(workload, batches * self._repeats)
        size = 1 if workload == "miss" else self._scheduler.config.max_running
        # A model drafter shares the target's noise, and would predict it.
        temperature = NOISE_TEMPERATURE if self._drafts.uses_ngrams else 0.0
        return self._compare(workload, [self._random_jobs(size, temperature) for _ in range(self._repeats)])

    def _compare(self, workload: str, batches: list[list[Job]]) -> Comparison:
        needed = max(len(job.prompt) for jobs in batches for job in jobs) + self._tokens
        if needed > (room := min(engine.longest_request for engine in self._engines)):
            raise UsageError(
                f"{workload} needs {needed} tokens a request, and there is room for {room}: lower --tokens"
            )
        for engine in self._engines:
            list(generate(engine, [Job("warm-up", batches[0][0].prompt[:8], Sampling(min(8, self._tokens)))]))
        counters = self._scheduler.counters
        rounds, accepted = counters.draft_rounds, counters.draft_tokens_accepted
        turns: tuple[list[_Turn], list[_Turn]] = ([], [])
        for number, jobs in enumerate(batches):
            for side, engine in zip(turns, self._engines, strict=True):
                side.append(_Turn(engine, jobs))
            self._alternate([turns[number % 2][-1], turns[1 - number % 2][-1]])
        rounds, accepted = counters.draft_rounds - rounds, counters.draft_tokens_accepted - accepted
        figure, unit = (
            (_step_ms, "ms a step") if workload == "round" else (_tokens_per_second, "output tok/s")
        )
        plain, speculative = map(figure, turns)
        pairs = list(zip(*turns, strict=True))
        return Comparison(
            workload,
            unit,
            plain,
            speculative,
            speculative / plain,
            [figure([after]) / figure([before]) for before, after in pairs],
            1 + accepted / rounds if rounds else None,
            all(before.replies == after.replies for before, after in pairs),
        )

    def _alternate(self, turns: list[_Turn]) -> None:
        """Alternate by step, unless overlap scheduling would let one engine compute on the other's clock."""
        by_step = all(engine.depth == 1 for engine in self._engines)
        while turns:
            turn = min(turns, key=lambda each: each.tokens) if by_step else turns[0]
            if not turn.advance():
                turns.remove(turn)

    def _random_jobs(self, count: int, temperature: float) -> list[Job]:
        vocab_size = self._engines[0].card.vocab_size
        prompts = self._random.integers(vocab_size, size=(count, PROMPT_TOKENS)).tolist()
        return [
            Job(str(index), prompt, Sampling(self._tokens, seed=prompt[0], temperature=temperature))
            for index, prompt in enumerate(prompts)
        ]


def _step_ms(turns: list[_Turn]) -> float:
    if not (steps := [seconds for turn in turns for seconds in turn.full_steps]):
        raise UsageError("the requests never all decoded in one step: lower --batch-size, or raise --tokens")
    return 1000 * statistics.median(steps)


def _tokens_per_second(turns: list[_Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(sum(turn.waits) for turn in turns)


def _edit_prompts() -> Iterator[str]:
    for task, module, name in EDITS:
        source = inspect.getsource(import_module(module))
        (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
        yield f"{task}\n\n```python\n{ast.get_source_segment(source, function)}\n```"
    for task, topic in QUOTES:
        yield f"{task}\n\n{pydoc_data.topics.topics[topic].strip()}"


def _chat_jobs(card: ModelCard, texts: list[str], tokens: int) -> list[Job]:
    if not card.chat_templates:
        raise UsageError("edit and chat need a chat model: give --model-path, or choose another --workload")
    templates, vocabulary = ChatTemplates(card), Vocabulary(card)
    sampling = Sampling(tokens, stop_token_ids=frozenset(card.eos_token_ids))
    rendered = [
        templates.render([{"role": "user", "content": text}], {"add_generation_prompt": True}, False)
        for text in texts
    ]
    return [Job("chat", vocabulary.encode(text, False, card.context_length), sampling) for text in rendered]
