"""Learns how long this worker's steps take, from the steps that it runs.

A step with prompt chunks costs a base for its size, plus the KV that its decodes read, plus each chunk's
attention. Sizes have a base each, because CUDA graphs and matmul tiles make that cost a staircase.
"""

import bisect
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from pdserve.common.stats import StepCost

Chunks = Sequence[tuple[int, int]]  # length and position

SAMPLES_PER_SIZE = 24
SURE = 3  # samples of one size
REFIT_EVERY = 256  # samples, unless the fit has proved wrong
SMALLEST_SIZE = 16
ATTENTION_TILE = 64  # a shorter chunk attends as slowly as one of this length
# A sample's terms, in units that keep the fit well conditioned.
CONTEXT, GRAPH_PAIRS, EAGER_PAIRS, EAGER_KEYS, CHUNKS, ROWS, LONE, LONE_ROWS = range(8)
UNITS = (1e5, 1e7, 1e7, 1e5, 10.0, 100.0, 1.0, 100.0)
DECODE_WEIGHT = 0.3  # steps of decodes alone have other kernels, so they only hint at a mixed step
# The weight of a made-up sample in which KV costs nothing. One long reply's context only creeps up, so the
# fit would put each dip in speed down to it, until no time was left for the bases and any chunk seemed free.
FREE_CONTEXT_WEIGHT = 0.01


def _sizes(graph_sizes: Sequence[int], most: int) -> list[int]:
    sizes = list(graph_sizes) or [SMALLEST_SIZE]
    while sizes[-1] < most:
        is_power_of_two = sizes[-1].bit_count() == 1
        sizes.append(sizes[-1] * 3 // 2 if is_power_of_two else 1 << sizes[-1].bit_length())
    return sizes


class StepTimes:
    def __init__(self, graph_sizes: Sequence[int], most_tokens: int) -> None:
        self.sizes = _sizes(graph_sizes, most_tokens)
        self.bases: list[float | None] = [None] * len(self.sizes)  # seconds; guessed for untried sizes
        self.cost: StepCost | None = None
        self._graphs = len(graph_sizes)
        self._rates = [0.0] * len(UNITS)
        # By size, so that a rare size is remembered. The last is for steps of decodes alone.
        self._samples = [deque[list[float]](maxlen=SAMPLES_PER_SIZE) for _ in range(len(self.sizes) + 1)]
        self._unfitted = 0

    def doubtful_size(self, tokens: int) -> int | None:
        """The next size above this many tokens, if its cost is only a guess or rests on a step or two."""
        index = bisect.bisect_right(self.sizes, tokens)
        return self.sizes[index] if index < len(self.sizes) and len(self._samples[index]) < SURE else None

    def decode_share(self, rows: int, context: int) -> float:
        """What decodes add to a step, in seconds."""
        return self._rates[CONTEXT] * context + self._rates[ROWS] * rows

    def predict(self, rows: int, context: int, chunks: Chunks) -> float | None:
        """Seconds, or None before any step with a chunk has been seen."""
        rates = self._rates
        if not chunks:
            return rates[LONE] + rates[LONE_ROWS] * rows + rates[CONTEXT] * context
        index, share, terms = self._describe(rows, context, chunks)
        base = self.bases[index]
        return base and base * share + sum(map(float.__mul__, rates, terms))

    def learn(self, rows: int, context: int, chunks: Chunks, seconds: float, is_surprise: bool) -> None:
        index, share, terms = self._describe(rows, context, chunks)
        samples = self._samples[index]
        samples.append([*terms, share, seconds])
        self._unfitted += 1
        if len(samples) <= SURE or self._unfitted >= (4 if is_surprise else REFIT_EVERY):
            self._fit()

    def _describe(self, rows: int, context: int, chunks: Chunks) -> tuple[int, float, list[float]]:
        """A step's size, its share of that size's base, and its other terms."""
        terms = [0.0] * len(UNITS)
        terms[CONTEXT] += context
        if not chunks:
            terms[LONE], terms[LONE_ROWS] = 1.0, float(rows)
            return len(self.sizes), 0.0, terms
        tokens, pairs, keys = rows, 0.0, 0.0
        for length, position in chunks:
            tokens += length
            keys += position + length / 2
            pairs += max(length, ATTENTION_TILE) * (position + length / 2)
        terms[CHUNKS], terms[ROWS] = float(len(chunks)), float(rows)
        index = min(bisect.bisect_left(self.sizes, tokens), len(self.sizes) - 1)
        if index < self._graphs:
            terms[GRAPH_PAIRS] = pairs
            return index, 1.0, terms
        terms[EAGER_PAIRS], terms[EAGER_KEYS] = pairs, keys
        return index, max(tokens, SMALLEST_SIZE) / self.sizes[index], terms

    def _fit(self) -> None:
        """Least squares on relative errors, which a stalled step can shift only a little."""
        self._unfitted, count = 0, len(UNITS)
        tried = [index for index in range(len(self.sizes)) if self._samples[index]]
        blocks = []
        for column, index in enumerate([*tried, len(self.sizes)]):
            if not self._samples[index]:
                continue
            samples = np.array(self._samples[index])
            block = np.zeros((len(samples), count + len(tried) + 1))
            block[:, :count], block[:, -1] = samples[:, :count] / UNITS, samples[:, -1]
            if column < len(tried):
                block[:, count + column] = samples[:, count]
            # A step that lands just behind a late one looks fast, and must not count for more.
            scale = np.maximum(samples[:, -1], max(np.sort(samples[:, -1])[len(samples) // 2], 1e-5))
            blocks.append(block / scale[:, None] * (1 if column < len(tried) else DECODE_WEIGHT))
        free_context = np.zeros((1, count + len(tried) + 1))
        free_context[0, CONTEXT] = FREE_CONTEXT_WEIGHT / scale.min()
        solution = _solve_nonnegative(np.concatenate([*blocks, free_context]), np.array(self._rates) * UNITS)
        self._rates = (solution[:count] / UNITS).tolist()
        self._spread(
            {index: max(base, 1e-6) for index, base in zip(tried, solution[count:].tolist(), strict=True)}
        )

    def _spread(self, bases: dict[int, float]) -> None:
        """Give the untried sizes the lowest cost that they surely do not exceed."""
        if not bases:
            return
        rates = self._rates
        # Noise can make the fit give a base's time to the other terms, but it cannot hide whole steps.
        whole = min(median(each[-1] / each[-2] for each in self._samples[i]) / self.sizes[i] for i in bases)
        token = max(min(base / self.sizes[index] for index, base in bases.items()), whole / 2)
        for index, size in enumerate(self.sizes):
            guesses = [
                base + max(0, size - self.sizes[tried]) * max(base / self.sizes[tried], token)
                for tried, base in bases.items()
            ]
            guesses += [rates[LONE] + size * token] if rates[LONE] and index < max(bases) else []
            self.bases[index] = bases.get(index) or min(guesses)
        self.cost = StepCost(
            least=rates[LONE] or bases[min(bases)] * min(1, ATTENTION_TILE / self.sizes[min(bases)]),
            token=token,
            key=rates[CONTEXT],
            pair=max(rates[GRAPH_PAIRS], rates[EAGER_PAIRS]),
            widest=self.sizes[max(bases)],
        )


def _solve_nonnegative(system: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The last column is the right side. A rate that the samples leave open stays as it was `before`."""
    products = system.T @ system
    left, right = products[:-1, :-1], products[:-1, -1]
    terms = len(before)
    is_rate = (np.arange(len(left)) < terms) & (np.arange(len(left)) != LONE)
    pull = np.diag(left) * np.where(is_rate, 1e-3, 1e-9) + 1e-9
    left += np.diag(pull)
    right[:terms] += pull[:terms] * before
    kept, solution = np.arange(len(left)), np.zeros(len(left))
    while len(kept):
        found = np.linalg.solve(left[np.ix_(kept, kept)], right[kept])
        if found.min() >= 0:
            solution[kept] = found
            break
        # The bases are given up last: a term that has gone negative is usually what distorts them.
        doubted = found[kept < terms]
        kept = np.delete(kept, doubted.argmin() if len(doubted) and doubted.min() < 0 else found.argmin())
    return solution
