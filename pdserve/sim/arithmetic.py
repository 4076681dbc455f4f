"""Ceilings from steady-state arithmetic. They ignore queueing and bursts, so a simulation finds less."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.shape import Schedule
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import Layout


class Ceiling(NamedTuple):
    rate: float  # requests a second, for the whole cluster
    stage: str


class _Request(NamedTuple):
    prompt: int
    uncached: int  # prompt tokens that no cache can have
    output: int


def _requests(schedule: Schedule, cache_tokens: int) -> Iterator[_Request]:
    """As if the pools were one cache, and every next turn found its history there."""
    cache: OrderedDict[int, int] = OrderedDict()
    cache_used = 0
    for conversation in schedule.conversations:
        history = 0
        for turn in conversation.turns:
            cached = history if cache_tokens else 0
            for key, tokens in turn.pieces:
                known = cache.pop(key, 0)
                cached += min(known, tokens)
                cache[key] = max(known, tokens)
                cache_used += cache[key] - known
            while cache_used > cache_tokens:
                cache_used -= cache.popitem(last=False)[1]
            prompt = history + turn.new_tokens
            yield _Request(prompt, max(1, prompt - cached), turn.output_len)
            history = prompt + turn.output_len


class Arithmetic:
    def __init__(self, setup: ClusterSpec, schedule: Schedule, slo: Slo, workers: int) -> None:
        self._setup, self._slo, self._steps = setup, slo, setup.profile.steps
        self._ttft, self._tpot = slo.limits.get("ttft_ms", math.inf), slo.limits.get("tpot_ms", math.inf)
        self._itl = slo.limits.get("max_gap_ms", math.inf)
        pool = setup.pages * setup.pool.page_size
        everyone = list(_requests(schedule, 0 if setup.pool.disable_radix_cache else pool * workers))
        self._count = len(everyone)
        self._served = [each for each in everyone if each.prompt + each.output <= setup.longest_request]
        served = self._served or everyone
        self._uncached = fmean(each.uncached for each in served)
        self._decodes = max(1e-6, fmean(each.output - 1 for each in served))
        # These means are weighted by tokens, since most tokens belong to long prompts and long replies.
        self._depth = (
            fmean(each.uncached * (each.prompt - each.uncached / 2) for each in served) / self._uncached
        )
        outputs = [each.output for each in served]
        self._context = fmean([each.prompt + each.output / 2 for each in served], outputs)
        kv_tokens = fmean([each.uncached + each.output / 2 for each in served], outputs)
        self._most_rows = max(1, min(setup.pool.max_running_requests, int(pool / kv_tokens)))
        self._row_limit = "max running" if self._most_rows < int(pool / kv_tokens) else "KV memory"

    def ceiling(self, layout: Layout) -> Ceiling:
        chunk = layout.chunked_prefill_size
        if reason := self._why_infeasible(chunk):
            return Ceiling(0, reason)
        if layout.colocated:
            stages = [(layout.colocated, self._colocated(chunk))]
        else:
            link = self._setup.link_bytes_per_s / (self._uncached * self._setup.profile.kv_bytes_per_token)
            stages = [
                (layout.prefill, Ceiling(chunk / self._uncached / self._step(0, chunk) * 1000, "prefill")),
                (layout.decode, self._decode()),
            ]
            if self._decodes > 0.5:
                stages.append((min(layout.prefill, layout.decode), Ceiling(link, "link")))
        unserved = self._count / len(self._served)
        return min(Ceiling(count * each.rate * unserved, each.stage) for count, each in stages)

    def _step(self, rows: int, chunk: float) -> float:
        pieces = math.ceil(chunk / self._uncached)
        chunks = [(chunk / pieces, self._depth - chunk / pieces / 2) for _ in range(pieces)]
        return self._steps.step_ms(rows, rows * self._context, chunks)

    def _why_infeasible(self, chunk: int) -> str | None:
        """Why too many requests would miss even on an idle cluster."""
        needed = self._slo.attainment * self._count - 1e-9
        if len(self._served) < needed:
            return "requests too long"
        in_time = [each for each in self._served if self._idle_ttft(each, chunk) <= self._ttft]
        if len(in_time) < needed:
            return "prefill, even when idle"
        itl = min(self._itl, self._tpot)
        smooth = sum(each.output == 1 or self._steps.step_ms(1, each.prompt, []) <= itl for each in in_time)
        return "decode, even when idle" if smooth < needed else None

    def _idle_ttft(self, request: _Request, chunk: int) -> float:
        steps = math.ceil(request.uncached / chunk)
        length = request.uncached / steps
        return steps * self._steps.step_ms(0, 0, [(length, request.prompt - (request.uncached + length) / 2)])

    def _decode(self) -> Ceiling:
        limit, sizes = min(self._itl, self._tpot), range(1, self._most_rows + 1)
        rows = [count for count in sizes if count == 1 or self._step(count, 0) <= limit]
        rate = max(count / self._step(count, 0) for count in rows) / self._decodes * 1000
        return Ceiling(rate, f"decode: {self._row_limit}" if rows[-1] == self._most_rows else "decode")

    def _colocated(self, chunk: int) -> Ceiling:
        """Just enough steps carry a prompt chunk for prefill to keep up with decode."""
        itl, most_rows = self._itl, self._most_rows
        last_chunks = ((min(chunk, each.uncached), each.prompt) for each in self._served)
        stalling = sum(self._steps.step_ms(1, 0, [(size, end - size)]) > itl for size, end in last_chunks)
        if stalling:  # in a larger batch, most replies would share a step with a chunk that breaks the ITL
            most_rows = min(most_rows, max(1, len(self._served) // stalling))
        prompts_only = chunk / self._uncached / self._step(0, chunk)
        in_turn = 1 / (1 / prompts_only + self._decodes * self._step(1, 0))
        best = Ceiling(in_turn, "chunks stall decodes" if stalling else "prefill")
        for rows in range(1, most_rows + 1):
            plain = self._step(rows, 0)
            for size in (chunk * eighths / 8 for eighths in range(1, 9)):
                mixed, share = self._step(rows, size), rows * self._uncached / (self._decodes * size)
                mean = min(share, 1) * mixed + max(0, 1 - share) * plain
                if mixed <= itl and mean <= self._tpot:
                    rate = rows / self._decodes / mean / max(share, 1)
                    limited = "chunks stall decodes" if most_rows < self._most_rows else self._row_limit
                    stage = limited if rows == most_rows and share < 1 else "step time"
                    best = max(best, Ceiling(rate, stage))
        return Ceiling(best.rate * 1000, best.stage)
