"""Hosts and ports, for IPv4 and IPv6 alike."""

import errno
import ipaddress
import socket

from pdserve.common.errors import UsageError

WILDCARDS = ("0.0.0.0", "::")


def bare_host(host: str) -> str:
    return host.removeprefix("[").removesuffix("]")


def join_address(host: str, port: int) -> str:
    host = bare_host(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return bare_host(host), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(bare_host(host)).is_loopback
    except ValueError:
        return host == "localhost"


def listen_error(host: str, port: int, code: int | None, reason: str, flag: str) -> UsageError:
    if code == errno.EADDRINUSE:
        return UsageError(f"port {port} on {host} is taken: stop what uses it, or choose another with {flag}")
    return UsageError(f"cannot listen on {join_address(host, port)} ({reason}): check --host and {flag}")


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening TCP socket, or an error that names `flag` as the remedy."""
    host = bare_host(host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        reason = errno.errorcode.get(error.errno or 0, str(error))
        raise listen_error(host, port, error.errno, reason, flag) from None


def address_facing(host: str) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    family, kind, _, _, target = socket.getaddrinfo(bare_host(host), 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])
