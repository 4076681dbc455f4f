"""A rank other than the first. It runs the steps that it is sent, and moves its own share of the KV."""

import gc
import os
import signal
import sys
import threading
import traceback
from functools import partial
from typing import NoReturn

from pdserve.common.errors import UsageError
from pdserve.common.layout import Shard
from pdserve.common.processes import death_with_parent
from pdserve.engine.engine import Engine
from pdserve.engine.execution.host_memory import HostPool
from pdserve.engine.step import Step
from pdserve.models.group import connect, open_store
from pdserve.transfer.catalog import open_transports
from pdserve.transfer.gate import Gate
from pdserve.transfer.probe import ProbeBuffer
from pdserve.transfer.sharded import OwnPort
from pdserve.transfer.transport import TransportContext, WriteResult
from pdserve.worker.rank_messages import (
    Answer,
    Channel,
    CloseGate,
    Command,
    CopyPages,
    Failed,
    Forget,
    Listen,
    OpenGate,
    OpenHostPool,
    ProbeTask,
    Send,
    Sent,
    Start,
)


def _run_steps(engine: Engine, steps: Channel[Step]) -> None:
    while True:
        engine.runner.launch(steps.receive())


def _obey(engine: Engine, control: Channel[Command]) -> None:
    def report(number: int, result: WriteResult) -> None:
        control.send(Sent(number, result))

    def copied(number: int, error: str | None) -> None:
        report(number, WriteResult(error))

    listen = control.receive()
    assert isinstance(listen, Listen)
    probes = ProbeBuffer(engine.regions)
    gate = Gate({name: region.page_bytes for name, region in probes.regions.items()})
    context = TransportContext(regions=probes.regions, gate=gate, **listen.context)
    port = OwnPort(open_transports(listen.backend, context), gate, probes)
    control.send(Answer(endpoints=port.endpoints))
    while True:
        match command := control.receive():
            case Send():
                port.write(
                    command.peer_id,
                    command.peer,
                    command.ticket,
                    command.spans,
                    partial(report, command.number),
                )
            case ProbeTask():
                port.probe(command.task, partial(report, command.number))
            case Forget():
                port.forget(command.transport, command.peer_id)
            case OpenGate():
                port.open(command.ticket, command.pages)
                control.send(Answer())
            case CloseGate():
                control.send(Answer(port.close(command.ticket)))
            case OpenHostPool():
                engine.enter_thread()
                host = HostPool(engine.runner.pools, command.pages, engine.enter_thread)
                control.send(Answer())
            case CopyPages():
                host.copy(command.to_host, command.pairs, partial(copied, command.number))


def _die(control: Channel[Command], error: BaseException | None) -> NoReturn:
    try:
        if error and not isinstance(error, EOFError | ConnectionError | UsageError):
            traceback.print_exception(error)
        control.send(Failed(str(error)))
    finally:
        os._exit(1)  # another thread may be stuck in a collective


def main() -> None:
    # Its one-sided writes must not outlive the first rank, whose exit is what peers look for.
    death_with_parent()()
    for number in (signal.SIGINT, signal.SIGTERM):  # stopping is the first rank's decision
        signal.signal(number, signal.SIG_IGN)
    control: Channel[Command] = Channel(int(sys.argv[1]), Command)
    steps: Channel[Step] = Channel(int(sys.argv[2]), Step)
    threading.excepthook = lambda failure: _die(control, failure.exc_value)
    try:
        start = control.receive()
        assert isinstance(start, Start)
        store = open_store(start.store_port)
        group = connect(store, Shard(start.rank, start.engine.tp_size), start.backend)
        engine = Engine(start.model, start.engine, group, start.speculation)
        gc.freeze()
        sys.setswitchinterval(0.001)
        threading.Thread(target=_obey, args=(engine, control), daemon=True).start()
        engine.launcher.submit(_run_steps, engine, steps).result()
    except BaseException as error:
        _die(control, error)


if __name__ == "__main__":
    main()
