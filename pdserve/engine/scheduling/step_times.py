"""A linear model of this worker's step times, fitted online to the steps that it runs.

A step with prefill chunks costs a base time for its size in tokens, plus the KV that its decodes read, plus
each chunk's attention. Each size has its own base, as CUDA graphs and matmul tiles make it a step function.
"""

import bisect
from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np

from pdserve.common.stats import StepCost

Chunks = Sequence[tuple[int, int]]  # length and position

SAMPLES_PER_SIZE = 24
MIN_SAMPLES = 3  # of one size, before its base is trusted
REFIT_EVERY = 256  # samples; outliers cause a refit sooner
SMALLEST_SIZE = 16
ATTENTION_TILE = 64  # a shorter chunk attends as slowly as one of this length
# The features, with units that keep the fit well conditioned: the decodes' KV tokens; the chunks' query-key
# pairs in and outside a CUDA graph; their keys; the numbers of chunks and decodes; two for decode-only steps.
CONTEXT, GRAPH_PAIRS, EAGER_PAIRS, EAGER_KEYS, CHUNKS, ROWS, DECODE_FIXED, DECODE_ROWS = range(8)
UNITS = (1e5, 1e7, 1e7, 1e5, 10.0, 100.0, 1.0, 100.0)
DECODE_WEIGHT = 0.3  # decode-only steps use other kernels, so they count less in the fit
# A weak prior that reading KV is free. When one long reply is the only load, context only grows, so the fit
# would blame every slowdown on it, until the bases fell to zero and every chunk looked free.
CONTEXT_PRIOR_WEIGHT = 0.01


def _sizes(graph_sizes: Sequence[int], most: int) -> list[int]:
    sizes = list(graph_sizes) or [SMALLEST_SIZE]
    while sizes[-1] < most:
        is_power_of_two = sizes[-1].bit_count() == 1
        sizes.append(sizes[-1] * 3 // 2 if is_power_of_two else 1 << sizes[-1].bit_length())
    return sizes


class StepTimes:
    def __init__(self, graph_sizes: Sequence[int], most_tokens: int) -> None:
        self.sizes = _sizes(graph_sizes, most_tokens)
        self.bases: list[float | None] = [None] * len(self.sizes)  # seconds; extrapolated if unmeasured
        self.cost: StepCost | None = None
        self._graphs = len(graph_sizes)
        self._rates = [0.0] * len(UNITS)
        # By size, so that common sizes do not displace a rare one. The last is for decode-only steps.
        self._samples = [deque[list[float]](maxlen=SAMPLES_PER_SIZE) for _ in range(len(self.sizes) + 1)]
        self._unfitted = 0

    def next_unmeasured_size(self, tokens: int) -> int | None:
        """The next size above this many tokens, if it has too few samples to be trusted."""
        index = bisect.bisect_right(self.sizes, tokens)
        is_unmeasured = index < len(self.sizes) and len(self._samples[index]) < MIN_SAMPLES
        return self.sizes[index] if is_unmeasured else None

    def decode_seconds(self, rows: int, context: int) -> float:
        """What decodes add to a step, in seconds."""
        return self._rates[CONTEXT] * context + self._rates[ROWS] * rows

    def predict(self, rows: int, context: int, chunks: Chunks) -> float | None:
        """Seconds, or None before any step with a chunk has been seen."""
        rates = self._rates
        if not chunks:
            return rates[DECODE_FIXED] + rates[DECODE_ROWS] * rows + rates[CONTEXT] * context
        index, share, terms = self._features(rows, context, chunks)
        base = self.bases[index]
        return base and base * share + sum(map(float.__mul__, rates, terms))

    def learn(self, rows: int, context: int, chunks: Chunks, seconds: float, is_outlier: bool) -> None:
        index, share, terms = self._features(rows, context, chunks)
        samples = self._samples[index]
        samples.append([*terms, share, seconds])
        self._unfitted += 1
        if len(samples) <= MIN_SAMPLES or self._unfitted >= (4 if is_outlier else REFIT_EVERY):
            self._fit()

    def _features(self, rows: int, context: int, chunks: Chunks) -> tuple[int, float, list[float]]:
        """The index of a step's size, the fraction of that size's base that it pays, and its features."""
        terms = [0.0] * len(UNITS)
        terms[CONTEXT] += context
        if not chunks:
            terms[DECODE_FIXED], terms[DECODE_ROWS] = 1.0, float(rows)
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
            # A step that completes right after a late one looks fast, so no weight exceeds the median's.
            scale = np.maximum(samples[:, -1], max(np.sort(samples[:, -1])[len(samples) // 2], 1e-5))
            blocks.append(block / scale[:, None] * (1 if column < len(tried) else DECODE_WEIGHT))
        prior = np.zeros((1, count + len(tried) + 1))
        prior[0, CONTEXT] = CONTEXT_PRIOR_WEIGHT / scale.min()
        solution = _solve_nonnegative(np.concatenate([*blocks, prior]), np.array(self._rates) * UNITS)
        self._rates = (solution[:count] / UNITS).tolist()
        self._extrapolate(
            {index: max(base, 1e-6) for index, base in zip(tried, solution[count:].tolist(), strict=True)}
        )

    def _extrapolate(self, bases: dict[int, float]) -> None:
        """Estimate each unmeasured size's base as the tightest upper bound that the measured ones give."""
        if not bases:
            return
        rates = self._rates
        # Noise can move time from the bases to other terms, so measured step times give a floor for `token`.
        measured = min(
            median(each[-1] / each[-2] for each in self._samples[i]) / self.sizes[i] for i in bases
        )
        token = max(min(base / self.sizes[index] for index, base in bases.items()), measured / 2)
        for index, size in enumerate(self.sizes):
            guesses = [
                base + max(0, size - self.sizes[tried]) * max(base / self.sizes[tried], token)
                for tried, base in bases.items()
            ]
            if rates[DECODE_FIXED] and index < max(bases):
                guesses.append(rates[DECODE_FIXED] + size * token)
            self.bases[index] = bases.get(index) or min(guesses)
        self.cost = StepCost(
            least=rates[DECODE_FIXED] or bases[min(bases)] * min(1, ATTENTION_TILE / self.sizes[min(bases)]),
            token=token,
            key=rates[CONTEXT],
            pair=max(rates[GRAPH_PAIRS], rates[EAGER_PAIRS]),
            widest=self.sizes[max(bases)],
        )


def _solve_nonnegative(system: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Non-negative least squares, with targets in the last column and a ridge towards `previous` rates."""
    products = system.T @ system
    left, right = products[:-1, :-1], products[:-1, -1]
    terms = len(previous)
    is_rate = (np.arange(len(left)) < terms) & (np.arange(len(left)) != DECODE_FIXED)
    ridge = np.diag(left) * np.where(is_rate, 1e-3, 1e-9) + 1e-9
    left += np.diag(ridge)
    right[:terms] += ridge[:terms] * previous
    kept, solution = np.arange(len(left)), np.zeros(len(left))
    while len(kept):
        found = np.linalg.solve(left[np.ix_(kept, kept)], right[kept])
        if found.min() >= 0:
            solution[kept] = found
            break
        # Zero a negative rate before a negative base: the rate is usually what distorted the base.
        rates = found[kept < terms]
        kept = np.delete(kept, rates.argmin() if len(rates) and rates.min() < 0 else found.argmin())
    return solution
