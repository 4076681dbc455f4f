"""A worker's control sockets: one that everybody dials, and one to each peer that it writes to."""

import logging
from collections.abc import Iterator

import msgspec
import zmq

from pdserve.common.config.handoff import HandoffConfig
from pdserve.common.messages import Envelope, ToRouter, ToWorker
from pdserve.common.net.secret import AccessConfig
from pdserve.common.net.zeromq import PEER_QUEUE, bind_control, dialling_socket, start_authenticator

log = logging.getLogger(__name__)

BURST = 256  # messages handled before the loop looks at its steps again
IDLE_SECONDS = 60.0
CONNECT_SECONDS = 2.0


class ControlSockets:
    def __init__(
        self, host: str, port: int, access: AccessConfig, timeout: float = HandoffConfig.transfer_timeout
    ) -> None:
        self._timeout = timeout
        self._access = access
        self._context: zmq.SyncContext = zmq.Context()
        self._authenticator = start_authenticator(self._context, access)
        self.listener, self.port = bind_control(self._context, host, port, access)
        self._peers: dict[str, tuple[zmq.SyncSocket, float]] = {}  # with the time of last use
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(ToWorker)
        self._malformed = 0

    def receive(self) -> Iterator[tuple[bytes, ToWorker]]:
        for _ in range(BURST):
            try:
                session, *parts = self.listener.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            try:
                message = self._decoder.decode(parts[0])
            except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
                self._malformed += 1
                if self._malformed.bit_count() == 1:  # ever more rarely, so that a flood cannot fill the log
                    log.warning("ignored malformed control message %d: %r", self._malformed, str(error)[:200])
                continue
            yield session, message

    def reply(self, session: bytes, message: ToRouter) -> None:
        self.listener.send(session, zmq.SNDMORE)
        self.listener.send(self._encoder.encode(message))

    def post(self, address: str, envelope: Envelope, now: float) -> None:
        """Send if possible. Peers repeat whatever matters, and time out on silence."""
        try:
            socket = self._peers[address][0] if address in self._peers else self._dial(address)
            self._peers[address] = (socket, now)
            socket.send(self._encoder.encode(envelope), zmq.NOBLOCK)
        except (zmq.ZMQError, ValueError) as error:
            log.debug("dropped a message for %r: %s", address, error)

    def close_idle(self, now: float) -> None:
        for address, (socket, used_at) in list(self._peers.items()):
            if now - used_at > IDLE_SECONDS:
                socket.close()
                del self._peers[address]

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy(linger=500)  # a drained worker's last commits and tokens must still leave

    def _dial(self, address: str) -> zmq.SyncSocket:
        socket = dialling_socket(self._context, address, PEER_QUEUE, self._access)
        # TCP doubles its wait after each lost packet, so a healed network would stay unused for about as
        # long as it was cut. With these limits ZeroMQ drops such a connection and keeps dialling afresh.
        socket.tcp_maxrt = min(int(self._timeout * 1000), 2**31 - 1)
        socket.connect_timeout = int(CONNECT_SECONDS * 1000)
        try:
            socket.connect(f"tcp://{address}")
        except zmq.ZMQError:
            socket.close()
            raise
        return socket
