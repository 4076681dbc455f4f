"""The ZeroMQ sockets that carry control messages. KV bytes never use them.

With a cluster secret they speak CURVE, and both ends' keys come from that secret.
"""

from types import SimpleNamespace
from typing import Any, TypeVar

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from pdserve.common.messages import MAX_MESSAGE_BYTES
from pdserve.common.net.address import bare_host, join_address, listen_error, split_address
from pdserve.common.net.secret import AccessConfig

Socket = TypeVar("Socket", bound=zmq.Socket[Any])

PEER_QUEUE = 65536  # messages queued for a peer that is not reading; the protocol survives losing more


def _key_pair(access: AccessConfig, side: str) -> tuple[bytes, bytes] | None:
    """Public and private."""
    key = access.key(f"control {side}")
    return (zmq.curve_public(z85.encode(key)), z85.encode(key)) if key else None


def _prepare(socket: zmq.Socket[Any], host: str, queue: int) -> None:
    socket.ipv6 = ":" in host
    socket.linger = 0
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    socket.sndhwm = queue
    socket.tcp_keepalive = 1


def start_authenticator(context: zmq.Context[Any], access: AccessConfig) -> ThreadAuthenticator | None:
    """Admit only the cluster's own key to the context's listening sockets. The caller stops it."""
    client = _key_pair(access, "client")
    if client is None:
        return None
    only_our_key = SimpleNamespace(callback=lambda domain, key: key == client[0])
    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback(credentials_provider=only_our_key)
    authenticator.start()
    return authenticator


def bind_control(
    context: zmq.Context[Socket], host: str, port: int, access: AccessConfig
) -> tuple[Socket, int]:
    """A worker's listening socket, and its port."""
    socket = context.socket(zmq.ROUTER)
    # No limit, as a token must never be dropped. A router that stops reading loses its session instead.
    _prepare(socket, host, 0)
    if server := _key_pair(access, "server"):
        socket.curve_server, socket.curve_secretkey = True, server[1]
    try:
        socket.bind(f"tcp://{join_address('127.0.0.1' if host == 'localhost' else host, port)}")
    except zmq.ZMQError as error:
        socket.close()
        flag = "--disaggregation-bootstrap-port"
        raise listen_error(bare_host(host), port, error.errno, error.strerror, flag) from None
    return socket, split_address(socket.getsockopt_string(zmq.LAST_ENDPOINT))[1]


def dialling_socket(context: zmq.Context[Socket], address: str, queue: int, access: AccessConfig) -> Socket:
    """A socket for `address`, not yet connected. `queue` 0 means that nothing is ever dropped."""
    socket = context.socket(zmq.DEALER)
    _prepare(socket, address.rpartition(":")[0], queue)
    if (server := _key_pair(access, "server")) and (client := _key_pair(access, "client")):
        socket.curve_serverkey = server[0]
        socket.curve_publickey, socket.curve_secretkey = client
    return socket
