"""Choosing the workers for a request."""

from collections.abc import Iterable
from typing import NamedTuple

from pdserve.router.fleet import Worker


class Placement(NamedTuple):
    source: Worker  # computes the prompt
    target: Worker | None  # decodes; None if the source does that too


def _prompt_order(worker: Worker) -> tuple[int, int]:
    return worker.prompt_load, len(worker.requests)


def _decode_order(worker: Worker) -> tuple[float, int]:
    return worker.decode_load, worker.prompt_load


def choose_target(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """The least loaded decode worker to which `source` has a proven link."""
    granting = (w for w in workers if w.info.role == "decode" and w.status and not w.status.problem)
    return min(filter(source.reaches, granting), key=_decode_order, default=None)


def place(workers: list[Worker], decodes: bool) -> Placement | None:
    """The least loaded of `workers`, which are ready and large enough. `decodes`: more than one token is due."""
    prefills = sorted((w for w in workers if w.info.role == "prefill"), key=_prompt_order)
    colocated = [w for w in workers if w.info.role == "colocated"]
    if not decodes and (prefills or colocated):
        return Placement(min(prefills + colocated, key=_prompt_order), None)
    whole = min(colocated, key=_decode_order, default=None)
    for source in prefills:
        if target := choose_target(source, workers):
            if whole is None or target.decode_load <= whole.decode_load:
                return Placement(source, target)
            break
    # With one side missing, the other does both jobs.
    anyone = whole or min(workers, key=_decode_order, default=None)
    return Placement(anyone, None) if anyone else None
