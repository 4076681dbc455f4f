"""Runs a pdserve command with hooks that a test works through files: a signal rarely lands mid-transfer.

A worker stops at a point for as long as the file of that name exists, and leaves `<point>.reached`.
"""

import json
import os
import threading
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

FOLDER, ONE_SIDED = "HOOKS_FOLDER", "HOOKS_ONE_SIDED"  # the variables through which the rig sets it up
BEFORE_WRITE, MID_WRITE, AFTER_WRITE = WRITE_POINTS = ("before-write", "mid-write", "after-write")
STUCK_STEP, LONG_STEP = "stuck-step", "long-step"  # one sleeps, the other computes
PACE = "pace"  # holds the seconds that each step takes at least
DRAFTS = "drafts"  # gains a line for each chain of drafts
PAGES = "pages"  # if it exists, it gains a line for each hand-off: its key, its writes and its pages' sums
POISON = 0  # a worker crashes on a prompt with this token after its first; a GPU's warm-up has it first


def _stay(folder, point):
    if (folder / point).exists():
        (folder / f"{point}.reached").touch()
    while (folder / point).exists():
        time.sleep(0.01)


def _hook_writes(folder):
    from pdserve.transfer.gate import PROBE_TICKET
    from pdserve.transfer.io.send_queues import SendQueues, batches

    write = SendQueues.write

    def in_halves(lanes, peer_id, peer, ticket, spans, done):
        halves = batches(spans, -(-sum(span.length for span in spans) // 2))
        results, finished = [], threading.Semaphore(0)
        for point, half in zip((BEFORE_WRITE, MID_WRITE), halves, strict=True):
            _stay(folder, point)
            write(lanes, peer_id, peer, ticket, half, lambda r: (results.append(r), finished.release()))
            finished.acquire()
        _stay(folder, AFTER_WRITE)
        done(next((result for result in results if result.error), results[0]))

    def hooked(lanes, peer_id, peer, ticket, spans, done):
        if ticket == PROBE_TICKET or not any((folder / point).exists() for point in WRITE_POINTS):
            return write(lanes, peer_id, peer, ticket, spans, done)
        threading.Thread(target=in_halves, args=(lanes, peer_id, peer, ticket, spans, done)).start()

    SendQueues.write = hooked


def _hook_steps(folder):
    from pdserve.engine.execution.runner import Runner

    launch = Runner.launch

    def hooked(runner, step):
        if any(POISON in start.tokens[1 : start.prompt_length] for start in step.starts):
            raise RuntimeError("a poisonous prompt")
        if (folder / STUCK_STEP).exists():
            (folder / f"{STUCK_STEP}.reached").touch()
            (folder / STUCK_STEP).read_bytes()  # a pipe: the wait takes no CPU, as in a deadlock
        while (folder / LONG_STEP).exists():
            (folder / f"{LONG_STEP}.reached").touch()
            time.sleep(0.01 * bool(sum(range(10_000))))
        if (folder / PACE).exists():
            time.sleep(float((folder / PACE).read_text() or 0))
        return launch(runner, step)

    Runner.launch = hooked


def _hook_drafts(folder):
    from tests.engine.speculation.recording import on_drafts

    def write(*row):
        with (folder / DRAFTS).open("a") as file:
            print(json.dumps(row), file=file)

    on_drafts(setattr, write)


def _hook_commits(folder):
    import torch

    from pdserve.decode.importer import Importer
    from pdserve.engine.execution.runner import Runner
    from pdserve.prefill.exporter import Exporter

    pools, writes = [], Counter()

    def before(owner, name, call):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (call(*arguments), original(*arguments))[1])

    def record(_, handoff, *rest):
        if (folder / PAGES).exists():
            sums = [
                int(pools[-1][page].view(torch.int32).sum())
                for page in handoff.attempt.seq.cache.tables[0].pages
            ]
            with (folder / PAGES).open("a") as file:
                print(json.dumps([handoff.key, writes[handoff.key], sums]), file=file)

    before(Runner, "attach", lambda _, pool, *others: pools.__setitem__(slice(None), [pool]))
    before(
        Exporter, "_write", lambda _, export, *rest: (folder / PAGES).exists() and writes.update([export.key])
    )
    before(Exporter, "_commit", record)
    before(Importer, "_commit", record)


def _make_one_sided():
    """As over RDMA: nothing that the receiver does can stop a write."""
    from pdserve.transfer.gate import Gate
    from pdserve.transfer.io.stream import StreamTransport

    start = StreamTransport.__init__
    StreamTransport.__init__ = lambda self, context, endpoint, *rest: start(
        self, context, replace(endpoint, one_sided=True), *rest
    )
    Gate.close = Gate.refuse_copies = lambda gate, ticket: 0


def run():
    from pdserve.cli.main import main

    folder = Path(os.environ[FOLDER])
    _hook_writes(folder)
    _hook_steps(folder)
    _hook_drafts(folder)
    _hook_commits(folder)
    if os.environ[ONE_SIDED]:
        _make_one_sided()
    main()


if __name__ == "__main__":
    run()
