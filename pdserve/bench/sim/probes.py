"""Trying one layout at one rate, each trial in a process of its own."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from pdserve.bench.results.format import Run, Slo
from pdserve.bench.results.sweep import passes
from pdserve.bench.sim.cluster import Setup
from pdserve.bench.sim.config import Layout
from pdserve.bench.sim.replay import Simulation
from pdserve.bench.workload.shape import Schedule
from pdserve.common.errors import UsageError

FULL_POOL, BUSY_LINK = 0.97, 0.6

Key = TypeVar("Key")


class Outcome(Struct):
    passed: bool
    stage: str = ""  # what made it fail
    problem: str | None = None  # why it could not run


def probe(setup: Setup, layout: Layout, schedule: Schedule, slo: Slo) -> Outcome:
    run = Simulation(setup, layout, slo).run(schedule, give_up=True)
    if run.summary.requests == schedule.requests and passes(run, slo):
        return Outcome(True)
    return Outcome(False, limiting_stage(run, slo))


def limiting_stage(run: Run, slo: Slo) -> str:
    """Reads the commonest kind of miss beside what the workers were doing."""
    misses, workers = run.summary.misses, run.workers or []
    reason = max(misses, key=lambda name: misses[name])
    full = {worker.role for worker in workers if worker.peak_pool_share > FULL_POOL}
    if reason == "failed":
        return "requests too long"
    if any(worker.role == "colocated" for worker in workers):
        if reason == "max_gap_ms":
            return "chunks stall decodes"
        return "decode" if reason == "tpot_ms" else "KV memory" if full else "prefill"
    if max(worker.link_busy_share for worker in workers) > BUSY_LINK:
        return "link"
    if "decode" in full:
        return "decode: KV memory"
    if reason in ("ttft_ms", "refused"):
        return "prefill"
    late = [record for record in run.requests if reason in slo.misses(record)]
    at_handoff = sum(record.second_token_ms == record.max_gap_ms for record in late)
    return "hand-off gap" if reason == "max_gap_ms" and 2 * at_handoff > len(late) else "decode"


class Trials(Generic[Key]):
    """Forked, so that a trial shares the workload without copying it and can be stopped at a deadline."""

    def __init__(self) -> None:
        self._running: dict[Connection, tuple[Key, BaseProcess]] = {}

    @property
    def keys(self) -> list[Key]:
        return [key for key, _ in self._running.values()]

    def start(self, key: Key, trial: Callable[[], Outcome]) -> None:
        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)

        def child() -> None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
            try:
                outcome = trial()
            except UsageError as error:
                outcome = Outcome(False, problem=str(error))
            writer.send_bytes(msgspec.msgpack.encode(outcome))

        process = context.Process(target=child, daemon=True)
        process.start()
        writer.close()
        self._running[reader] = key, process

    def next(self, deadline: float) -> tuple[Key, Outcome] | None:
        """A finished trial, or None if there is none by the deadline."""
        ready = wait(list(self._running), max(0.0, deadline - time.monotonic()))
        reader = next((each for each in self._running if each in ready), None)
        if reader is None:
            return None
        key, process = self._running.pop(reader)
        try:
            outcome = msgspec.msgpack.decode(reader.recv_bytes(), type=Outcome)
        except EOFError:
            outcome = Outcome(False, problem="a simulation died: if memory ran out, lower --jobs")
        reader.close()
        process.join()
        if outcome.problem:
            raise UsageError(outcome.problem)
        return key, outcome

    def close(self) -> None:
        for reader, (_, process) in self._running.items():
            process.kill()
            process.join()
            reader.close()
        self._running.clear()
