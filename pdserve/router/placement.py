"""Choosing the workers for a request."""

from collections.abc import Iterable
from typing import NamedTuple

from pdserve.router.fleet import Worker

# A worker is given this much of what it can hold. The excess is still on its way, through prefill.
OVERBOOKING = 1.25


class Placement(NamedTuple):
    source: Worker  # computes the prompt
    target: Worker | None  # decodes; None if the source does that too


def _prompt_order(worker: Worker) -> tuple[int, int]:
    return worker.prompt_load, len(worker.requests)


def _decode_order(worker: Worker) -> tuple[float, int]:
    return worker.decode_load, worker.prompt_load


def _grants(worker: Worker) -> bool:
    return worker.status is not None and not worker.status.problem


def choose_target(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """The least loaded decode worker to which `source` has a proven link."""
    decodes = (w for w in workers if w.info.role == "decode" and _grants(w) and source.reaches(w))
    return min(decodes, key=_decode_order, default=None)


def choose_refuge(source: Worker, workers: Iterable[Worker]) -> Worker | None:
    """Where a draining worker's request goes: to a prefill worker only if nothing else is left.

    With no room there it stays, since it would stop decoding for as long as it waited for pages.
    """
    usable = [w for w in workers if _grants(w) and not source.cannot_reach(w)]
    best = min(usable, key=lambda w: (w.info.role == "prefill", _decode_order(w)), default=None)
    return best if best and best.decode_load < 1 else None


def place(workers: list[Worker], decodes: bool) -> Placement | None:
    """The least loaded of `workers`, or None if the request should wait for room.

    `decodes` says whether more than one token is due.
    """
    placement = _least_loaded(workers, decodes)
    if placement and (placement.target or placement.source).decode_load < OVERBOOKING:
        return placement
    return None


def _least_loaded(workers: list[Worker], decodes: bool) -> Placement | None:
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
