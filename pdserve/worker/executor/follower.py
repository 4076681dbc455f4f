"""A rank that runs its leader's steps and commands. Both ends of its two channels are here."""

import gc
import itertools
import logging
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NoReturn

from pdserve.common.net.address import listen
from pdserve.engine.engine import Engine
from pdserve.engine.step import Step
from pdserve.observe.probe_server import serve_probes
from pdserve.worker.executor.channel import RankChannel
from pdserve.worker.executor.commands import Command, Done, LocalRank, RankReply, Send
from pdserve.worker.executor.launch import Ranks

log = logging.getLogger(__name__)


class RemoteRank:
    """The leader's end."""

    def __init__(self, ranks: Ranks, rank: int, control: RankChannel, steps: RankChannel) -> None:
        self._membership, self._rank, self._control, self._steps = ranks.membership, rank, control, steps
        self._is_child = ranks.topology.place(rank).host == ranks.place.host
        self._calls: dict[int, tuple[Command, Done]] = {}
        self._numbers = itertools.count()
        self._has_exited = threading.Event()
        # A stalled follower fills its socket, and the event loop must not wait for that.
        self._sender = ThreadPoolExecutor(1, f"to-rank-{rank}")
        threading.Thread(target=self._read, name=f"rank-{rank}", daemon=True).start()

    @staticmethod
    def of_leader(ranks: Ranks) -> list["RemoteRank"]:
        followers = ranks.topology.members(ranks.place.attention_set.rank)[1:]
        dialled = ranks.membership.dialled(2 * len(followers))
        return [
            RemoteRank(ranks, each, dialled[each, "control"], dialled[each, "steps"]) for each in followers
        ]

    def call(self, command: Command, done: Done) -> None:
        number = next(self._numbers)
        self._calls[number] = command, done
        self._sender.submit(self._control.send, (number, command))

    def send_step(self, step: Step) -> None:
        self._steps.send(step)

    def settle_writes(self, seconds: float) -> None:
        """Once the worker has ended: if the rank is seen to exit in time, its writes have drained."""
        if self._has_exited.wait(max(0, seconds)):
            while self._calls:
                command, done = self._calls.popitem()[1]
                if isinstance(command, Send):
                    done(RankReply("its rank has exited"))

    def _read(self) -> None:
        try:
            while True:
                number, reply = self._control.receive(tuple[int, RankReply])
                (self._calls.pop(number) if reply.is_last else self._calls[number])[1](reply)
        except (EOFError, OSError) as error:
            # Between hosts, a reset or a time-out may be the network's doing.
            if isinstance(error, EOFError) or self._is_child:
                self._has_exited.set()
        if not self._membership.ended.wait(1):  # its own report, or rank 0's, says more
            self._membership.end(f"the connection to {self._membership.describe(self._rank)} was lost")


def _run_steps(engine: Engine, steps: RankChannel) -> NoReturn:
    while True:
        engine.runner.launch(steps.receive(Step))


def _run_commands(rank: LocalRank, control: RankChannel) -> None:
    def answer(number: int, reply: RankReply) -> None:
        control.send((number, reply))

    while True:
        number, command = control.receive(tuple[int, Command])
        rank.call(command, partial(answer, number))


def _fail(ranks: Ranks, error: BaseException | None) -> NoReturn:
    membership = ranks.membership
    if not membership.ended.wait(1):  # a channel or a collective fails when another rank has
        traceback.print_exception(error)
        membership.end(f"{membership.describe(ranks.place.rank)} has failed: {error}")
    ranks.exit()


def _answer_probe(ranks: Ranks, path: str) -> tuple[int, bytes]:
    """So that an orchestrator can treat all hosts alike. The figures are the leader's to give."""
    if path not in ("/metrics", "/health", "/live"):
        return 404, b"A worker serves /metrics, /health and /live.\n"
    if path == "/health" and ranks.membership.has("drain"):
        return 503, b"draining\n"
    return 200, b"" if path == "/metrics" else b"ok\n"


def follow(ranks: Ranks, probe_port: int | None = None) -> NoReturn:
    """The whole life of a follower. Only an error of its start-up is raised."""
    with ranks.failing_together():
        host = ranks.start.host.listen
        probes = None if probe_port is None else listen(host, probe_port, "--metrics-port")
        ranks.connect()
        ranks.membership.on_end = ranks.exit
        control, steps = ranks.dial_leader("control"), ranks.dial_leader("steps")
        engine = Engine(ranks.start.settings, ranks.groups)
        rank = LocalRank(
            engine.regions, engine.host_pool, ranks.transport_settings, engine.adapters, engine.weights.start
        )
    if not ranks.place.local_rank:  # the process that an operator signals, which passes that on
        membership = ranks.membership
        signal.signal(signal.SIGINT, lambda *_: membership.end(None))
        signal.signal(signal.SIGTERM, lambda *_: membership.set("drain"))
        log.info("this host's ranks are ready, and serve in %s", ranks.id)
    gc.freeze()
    sys.setswitchinterval(0.001)
    threading.excepthook = lambda failure: _fail(ranks, failure.exc_value)
    threading.Thread(target=_run_commands, args=(rank, control), daemon=True).start()
    try:
        with serve_probes(probes, partial(_answer_probe, ranks)) if probes else nullcontext():
            engine.call(_run_steps, engine, steps)
    except Exception as error:
        _fail(ranks, error)
