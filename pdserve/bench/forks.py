"""Work in forked processes, which share what this one has read and can be stopped at a deadline."""

import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import msgspec

from pdserve.common.errors import UsageError

Key = TypeVar("Key")
Answer = TypeVar("Answer", bound=msgspec.Struct)


class Forks(Generic[Key, Answer]):
    def __init__(self, kind: type[Answer]) -> None:
        self._decode = msgspec.msgpack.Decoder(kind | str).decode  # a string is a UsageError
        self._running: dict[Connection, tuple[Key, BaseProcess]] = {}

    @property
    def keys(self) -> list[Key]:
        return [key for key, _ in self._running.values()]

    def start(self, key: Key, work: Callable[[], Answer]) -> None:
        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)

        def child() -> None:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
            reader.close()
            try:
                answer: Answer | str = work()
            except UsageError as error:
                answer = str(error)
            writer.send_bytes(msgspec.msgpack.encode(answer))

        process = context.Process(target=child, daemon=True)
        process.start()
        writer.close()
        self._running[reader] = key, process

    def next(self, deadline: float) -> tuple[Key, Answer] | None:
        """A finished piece of work, or None if there is none by this time on the monotonic clock."""
        ready = wait(list(self._running), max(0.0, deadline - time.monotonic()))
        reader = next((each for each in self._running if each in ready), None)
        if reader is None:
            return None
        key = self._running[reader][0]
        try:
            answer = self._decode(reader.recv_bytes())
        except (EOFError, OSError):
            answer = "a child process died: if memory ran out, use fewer processes or fewer requests"
        self._end(reader)
        if isinstance(answer, str):
            raise UsageError(answer)
        return key, answer

    def close(self) -> None:
        for reader in list(self._running):
            self._end(reader)

    def _end(self, reader: Connection) -> None:
        _, process = self._running.pop(reader)
        process.kill()
        process.join()
        reader.close()
