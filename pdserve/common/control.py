"""The ZeroMQ sockets that carry control messages. KV bytes never use them."""

from typing import Any, TypeVar

import zmq

from pdserve.common.address import bare_host, join_address, listen_error, split_address
from pdserve.common.messages import MAX_MESSAGE_BYTES

Socket = TypeVar("Socket", bound=zmq.Socket[Any])

PEER_QUEUE = 65536  # messages held for a peer that is not reading; the protocol survives losing more


def _prepare(socket: zmq.Socket[Any], host: str, queue: int) -> None:
    socket.ipv6 = ":" in host
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.sndhwm = queue
    socket.tcp_keepalive = 1


def bind_control(context: zmq.Context[Socket], host: str, port: int) -> tuple[Socket, int]:
    """A worker's listening socket, and its port."""
    socket = context.socket(zmq.ROUTER)
    # No limit, as a token must never be dropped. A router that stops reading loses its session instead.
    _prepare(socket, host, 0)
    try:
        socket.bind(f"tcp://{join_address('127.0.0.1' if host == 'localhost' else host, port)}")
    except zmq.ZMQError as error:
        socket.close()
        flag = "--disaggregation-bootstrap-port"
        raise listen_error(bare_host(host), port, error.errno, error.strerror, flag) from None
    return socket, split_address(socket.getsockopt_string(zmq.LAST_ENDPOINT))[1]


def dialling_socket(context: zmq.Context[Socket], address: str, queue: int) -> Socket:
    """A socket for `address`, not yet connected. `queue` 0 means that nothing is ever dropped."""
    socket = context.socket(zmq.DEALER)
    _prepare(socket, split_address(address)[0], queue)
    return socket
