"""The loop for a batch of jobs in this process, with no worker around the engine."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from pdserve.common.messages import Leg
from pdserve.common.request import Delta, Failure, Job
from pdserve.engine.scheduling.sequence import Sequence, unfit

if TYPE_CHECKING:  # they import torch, which takes seconds
    from pdserve.engine.engine import Engine
    from pdserve.engine.execution.runner import LaunchedStep

MASK_WAIT_SECONDS = 0.05


def generate(
    engine: "Engine", jobs: Iterable[Job], cancelled: set[str] | None = None
) -> Iterator[tuple[str, Delta]]:
    """Run jobs to their ends, yielding (job id, delta).

    The caller stops a job by adding its id to `cancelled`. Closing the iterator stops them all.
    """
    scheduler, live = engine.scheduler, {job.id: _sequence(engine, job) for job in jobs}
    cancelled = set() if cancelled is None else cancelled
    launched: deque[Future[LaunchedStep]] = deque()
    mask_is_ready = threading.Event()
    engine.masks.on_ready = mask_is_ready.set
    for seq in live.values():
        scheduler.add(seq)
    try:
        while not scheduler.idle:
            while cancelled:
                if stopped := live.pop(cancelled.pop(), None):
                    scheduler.remove(stopped)
            scheduler.admit(time.monotonic())
            if len(launched) < engine.depth and (step := scheduler.plan()):
                launched.append(engine.launcher.submit(engine.runner.launch, step))
            elif launched:
                for seq in scheduler.apply(launched.popleft().result().result()):
                    yield seq.leg.request, _delta(seq)
            else:
                mask_is_ready.wait(MASK_WAIT_SECONDS)
                mask_is_ready.clear()
    finally:
        for seq in live.values():
            scheduler.remove(seq)
        while launched:
            scheduler.apply(launched.popleft().result().result())


def _sequence(engine: "Engine", job: Job) -> Sequence:
    seq = Sequence(Leg(b"", job.id, 0), list(job.prompt), len(job.prompt), job.sampling)
    if problem := unfit(seq, engine.card.vocab_size, engine.longest_request):
        raise ValueError(problem)
    if job.sampling.grammar:
        engine.grammars.compile(job.sampling.grammar)
    return seq


def _delta(seq: Sequence) -> Delta:
    if seq.finish in ("error", "failed"):
        return Delta([], failure=Failure(400 if seq.finish == "error" else 500, seq.error))
    delta = Delta(seq.tokens[-seq.gained :], seq.logprobs[-seq.gained :] or None, finish=seq.finish)
    if seq.report is None:
        delta.prompt = seq.make_report()
    return delta
