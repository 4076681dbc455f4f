"""From flags to schedules: which conversations, and when each is due."""

import copy
import itertools
import math
import random
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from pdserve.bench.workload.config import MAX_REQUESTS, LoadConfig, WorkloadConfig
from pdserve.bench.workload.shape import ConversationShape, Piece, Schedule, TurnShape
from pdserve.bench.workload.sharegpt import read_sharegpt
from pdserve.bench.workload.traces import read_trace
from pdserve.common.errors import UsageError
from pdserve.common.net.downloads import locate

DEFAULT_REQUESTS = 200
SEGMENTS = 8
ROUNDS = 10  # in a sweep over concurrency, the default number of requests for each stream


class Workload:
    """Reads its file once, and can then schedule the same traffic at any rate."""

    def __init__(self, config: WorkloadConfig, load: LoadConfig) -> None:
        _check(config, load)
        self.config, self.load = config, load
        self.left_out = 0  # requests over --max-request-len
        self.ran_out = False  # a file had too few requests for --duration
        self.notes: list[str] = []  # doubts about a trace
        self.is_excerpt = False
        self._recorded = self._read() if config.trace or config.sharegpt else None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.config.tokenizer) if self.config.tokenizer else None

    @property
    def name(self) -> str:
        config = self.config
        if file := config.trace or config.sharegpt:
            return Path(file).name
        name = f"{config.input_len} in / {config.output_len} out"
        if other := config.swung:
            name += f" and {other.input_len} / {other.output_len} by turns of {config.swing_seconds:g} s"
        if config.length_spread:
            name += f" ±{config.length_spread:.0%}"
        if config.shared_prefix_len:
            name += f" after a shared prefix of {config.shared_prefix_len}"
        return name + (f", {config.turns} turns" if config.turns > 1 else "")

    @property
    def own_rate(self) -> float | None:
        """A trace's mean rate as recorded."""
        if not self._recorded or not self._recorded[-1].at:
            return None
        return sum(len(each.turns) for each in self._recorded[:-1]) / self._recorded[-1].at

    def reseeded(self, repeat: int) -> "Workload":
        """The same traffic with other random lengths and arrivals. A file's own stay as they are."""
        other = copy.copy(self)
        other.config = replace(self.config, seed=self.config.seed + 2 * repeat)  # a run uses two seeds
        return other

    def at_concurrency(self, concurrency: int) -> "Workload":
        other = copy.copy(self)
        other.load = replace(self.load, concurrency=concurrency)
        if self._recorded is None and not self.config.num_requests:
            requests = max(DEFAULT_REQUESTS, ROUNDS * concurrency * self.config.turns)
            other.config = replace(self.config, num_requests=min(requests, MAX_REQUESTS))
        return other

    def excerpt(self, requests: int) -> "Workload":
        """A smaller workload like this one. Of a file it joins evenly spaced segments.

        Alternating phases are shortened, if need be, so that both occur.
        """
        part = copy.copy(self)
        part.config = replace(self.config, num_requests=requests)
        part.is_excerpt = bool(self.config.swung)
        recorded = self._recorded or []
        turns = sum(len(conversation.turns) for conversation in recorded)
        if turns > requests:
            part.is_excerpt = True
            length = math.ceil(requests * len(recorded) / turns / SEGMENTS)
            centres = ((2 * number + 1) * len(recorded) // (2 * SEGMENTS) for number in range(SEGMENTS))
            indices = {centre - length // 2 + offset for centre in centres for offset in range(length)}
            chosen = sorted(index for index in indices if 0 <= index < len(recorded))
            intervals = (recorded[index].at - recorded[index - 1].at for index in chosen[1:])
            times = itertools.accumulate(intervals, initial=0.0)
            part._recorded = [
                replace(recorded[index], at=at) for index, at in zip(chosen, times, strict=True)
            ]
        return part

    def schedule(self, rate: float | None = None) -> Schedule:
        """The traffic at `rate`; by default, as the flags say."""
        rate = rate or self.load.rate or self.own_rate
        if self.load.concurrency:
            rate = None
        conversations = self._conversations(rate)
        times = self._times(conversations, rate) if rate else [0.0] * len(conversations)
        if other := self.config.swung:
            others = _take(_synthetic(other), sum(len(each.turns) for each in conversations))
            period = self.config.swing_seconds
            if self.is_excerpt and rate:
                period = min(period, len(conversations) / rate / 2)
            phases = zip(conversations, others, times, strict=True)
            conversations = [second if int(at / period) % 2 else first for first, second, at in phases]
        timed = tuple(
            ConversationShape(each.turns, at) for each, at in zip(conversations, times, strict=True)
        )
        return Schedule(timed, rate, self.load.concurrency)

    def _conversations(self, rate: float | None) -> list[ConversationShape]:
        count = self.config.num_requests
        if self.load.duration:
            if rate is None:
                raise UsageError("--duration needs a rate: add --rate, or use --num-requests")
            count = max(1, round(rate * self.load.duration))
            if count > MAX_REQUESTS:
                raise UsageError(f"a run has at most {MAX_REQUESTS:,} requests: lower --duration or --rate")
        if self._recorded is not None:
            taken = _take(self._recorded, count)
            self.ran_out |= bool(self.load.duration) and sum(len(each.turns) for each in taken) < (count or 0)
            return taken
        return _take(_synthetic(self.config), count or DEFAULT_REQUESTS)

    def _times(self, conversations: list[ConversationShape], rate: float) -> list[float]:
        """Arrival times, stretched so that the mean rate is exact: a sweep then compares like with like."""
        rng, kind = random.Random(self.config.seed + 1), self.load.arrivals
        if kind == "auto" and self.config.trace:
            times = [conversation.at for conversation in conversations]
            if len(times) > 1 and not times[-1] and rate != self.own_rate:
                raise UsageError(
                    f"these {len(times)} requests of {self.name} all arrive at once, so no rate can be "
                    "given to them: take more, or add --arrivals poisson"
                )
        else:
            shape = self.load.burst_cv**-2 if kind == "bursty" else 1.0
            intervals = (1.0 if kind == "uniform" else rng.gammavariate(shape, 1) for _ in conversations[1:])
            times = list(itertools.accumulate(intervals, initial=0.0))
        span = sum(len(conversation.turns) for conversation in conversations[:-1]) / rate
        return [time / times[-1] * span for time in times] if times[-1] else times

    def _read(self) -> list[ConversationShape]:
        config = self.config
        found: Iterable[ConversationShape]
        if config.trace:
            unit = None if config.trace_time_unit == "auto" else config.trace_time_unit
            found = read_trace(config.trace, unit, config.trace_block_size, self._note)
        else:
            assert config.sharegpt and self.tokenizer
            found = read_sharegpt(config.sharegpt, self.tokenizer, config.turns, config.seed)
        rest = itertools.islice(found, config.skip_requests, None)
        taken = _take(filter(self._fits, rest), config.num_requests)
        if not taken:
            raise UsageError(
                f"no request of {self.name} is left: check --skip-requests and --max-request-len"
            )
        rng = random.Random(config.seed)
        if config.sharegpt:
            return [ConversationShape(_with_pauses(each.turns, config.think_time, rng)) for each in taken]
        return [ConversationShape(each.turns, each.at - taken[0].at) for each in taken]

    def _note(self, text: str) -> None:
        """Said at once, before a long run, and again in its result."""
        self.notes.append(text)
        print(f"Warning: {text}", file=sys.stderr)

    def _fits(self, conversation: ConversationShape) -> bool:
        fits = conversation.total_tokens <= (self.config.max_request_len or math.inf)
        self.left_out += 0 if fits else len(conversation.turns)
        return fits


def load_tokenizer(name: str) -> Tokenizer:
    path = Path(name).expanduser()
    try:
        if not path.is_file():
            path = locate(name, None, "tokenizer", "tokenizer.json").path / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the tokenizers library raises plain Exception
        raise UsageError(
            f"cannot load the tokenizer {name} ({error!s:.160}): "
            "give --tokenizer a hub name, or a folder with tokenizer.json"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _check(config: WorkloadConfig, load: LoadConfig) -> None:
    file = config.trace or config.sharegpt
    if load.rate is not None and not 0 < load.rate < math.inf:
        raise UsageError(
            f"--rate is {load.rate}: give a positive number, or leave it out to send all at once"
        )
    if config.trace and config.sharegpt:
        raise UsageError("--trace and --sharegpt are two workloads: give one")
    if config.swung and (file or load.concurrency):
        raise UsageError(
            "a swinging workload has synthetic prompts and is open-loop: use --rate, and no file"
        )
    if load.rate and load.concurrency:
        raise UsageError("--rate is open-loop and --concurrency is closed-loop: give one")
    if load.duration and load.concurrency:
        raise UsageError("--duration needs a rate, and --concurrency has none: use --num-requests")
    if load.duration and config.num_requests:
        raise UsageError("--duration and --num-requests both set a run's size: give one")
    if config.sharegpt and not config.tokenizer:
        raise UsageError("--sharegpt needs a tokenizer to measure its replies: add --tokenizer")
    if load.arrivals != "auto" and load.concurrency:
        raise UsageError("--arrivals shapes a rate, and --concurrency has none: give one")
    if (file and config.shared_prefix_len) or (config.trace and config.turns > 1):
        raise UsageError("a file sets its own prompts: leave out --shared-prefix-len and --turns")


def _take(conversations: Iterable[ConversationShape], requests: int | None) -> list[ConversationShape]:
    """The first `requests` turns, cutting the last conversation short if need be."""
    taken, left = [], requests or MAX_REQUESTS
    for conversation in conversations:
        turns = conversation.turns[:left]
        taken.append(ConversationShape(turns, conversation.at))
        left -= len(turns)
        if not left:
            break
    return taken


def _with_pauses(turns: tuple[TurnShape, ...], mean: float, rng: random.Random) -> tuple[TurnShape, ...]:
    return (turns[0], *(replace(turn, think=mean * rng.expovariate(1)) for turn in turns[1:]))


def _synthetic(config: WorkloadConfig) -> Iterator[ConversationShape]:
    rng = random.Random(config.seed)
    keys = itertools.count(config.num_prefixes)

    def length(mean: int) -> int:
        reach = int(mean * config.length_spread)
        return max(1, rng.randint(mean - reach, mean + reach))

    while True:
        turns = [
            TurnShape((Piece(next(keys), length(config.input_len)),), length(config.output_len))
            for _ in range(config.turns)
        ]
        if config.shared_prefix_len:
            prefix = Piece(rng.randrange(config.num_prefixes), config.shared_prefix_len)
            turns[0] = replace(turns[0], pieces=(prefix, *turns[0].pieces))
        yield ConversationShape(_with_pauses(tuple(turns), config.think_time, rng))
