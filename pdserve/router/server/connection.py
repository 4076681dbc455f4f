"""A router's session with one worker: ordered and lossless until it breaks, and never resumed."""

import asyncio
import itertools
import logging
from collections.abc import Callable

import msgspec
import zmq
import zmq.asyncio

from pdserve.common.messages import ToRouter, ToWorker
from pdserve.common.net.secret import AccessConfig
from pdserve.common.net.zeromq import dialling_socket

log = logging.getLogger(__name__)

# Messages read before yielding to the event loop. A client's tokens from one turn share a write, which lets
# a router that has fallen behind catch up.
MESSAGES_A_TURN = 4


class WorkerSession:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        address: str,
        access: AccessConfig,
        on_message: Callable[[ToRouter], None],
        on_break: Callable[[str], None],
    ) -> None:
        self._socket = dialling_socket(context, address, 0, access)
        try:
            self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        except zmq.ZMQError:
            self._socket.close()
            raise
        self._on_message = on_message
        self._on_break = on_break
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(ToRouter)
        self._connected = True
        try:
            self._socket.connect(f"tcp://{address}")
        except zmq.ZMQError:
            self._connected = False  # not an address at all: the worker is reported as not answering
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]
        for task in self._tasks:
            task.add_done_callback(self._ended)

    def send(self, message: ToWorker) -> None:
        if self._connected:
            self._socket.send(self._encoder.encode(message))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    def _ended(self, task: asyncio.Task[None]) -> None:
        """Without this, a failed task would leave the session open with nobody reading it."""
        if not task.cancelled() and (error := task.exception()):
            log.error("the router failed on a worker's message", exc_info=error)
            self._on_break(f"the router failed on one of its messages ({error!r})")

    async def _read(self) -> None:
        for count in itertools.count(1):
            try:
                message = self._decoder.decode(await self._socket.recv())
            except msgspec.DecodeError as error:
                return self._on_break(f"it sent a malformed message ({error})")
            self._on_message(message)
            if count % MESSAGES_A_TURN == 0:
                await asyncio.sleep(0)  # a ready socket never suspends, and clients must get their turn

    async def _watch(self) -> None:
        await self._monitor.recv_multipart()
        self._connected = False
        # This event can overtake the last frames, and without them a clean exit would look like a crash.
        await asyncio.sleep(0.02)
        while await self._socket.poll(0):
            await asyncio.sleep(0)
        self._on_break("its connection closed")
