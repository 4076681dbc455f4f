"""Hosts and ports, for IPv4 and IPv6 alike."""

import contextlib
import errno
import ipaddress
import re
import resource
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


def listen(host: str, port: int, flag: str, shared: bool = False) -> socket.socket:
    """A listening TCP socket, or an error that names `flag` as the remedy."""
    host = bare_host(host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096, reuse_port=shared)
    except OSError as error:
        reason = errno.errorcode.get(error.errno or 0, str(error))
        raise listen_error(host, port, error.errno, reason, flag) from None


def raise_file_limit() -> None:
    """Each connection is an open file, and the usual soft limit of 1,024 is soon reached."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def listen_many(host: str, port: int, flag: str, count: int) -> list[socket.socket]:
    """Sockets on one port, among which the kernel balances connections."""
    alone = listen(host, port, flag)  # a shared socket would join another program's silently
    if count == 1:
        return [alone]
    with alone:
        port = alone.getsockname()[1]
    return [listen(host, port, flag, shared=True) for _ in range(count)]


class HostList:
    """Names, addresses and networks. A name matches only as it is written: it is never looked up."""

    def __init__(self, text: str, flag: str) -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for item in text.replace(",", " ").split():
            try:
                self._networks.append(ipaddress.ip_network(bare_host(item), strict=False))
            except ValueError:
                if not re.fullmatch(r"[\w.-]+", item):
                    raise UsageError(
                        f"{item} in {flag} is no name, address or network: write it like 10.0.0.0/24"
                    ) from None
                self._names.add(item.lower())

    def __contains__(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(bare_host(host))
        except ValueError:
            return host.lower() in self._names
        return "%" not in host and any(address in network for network in self._networks)


def own_address(wildcard: str) -> str:
    """The address at which other hosts reach this one, if that is unambiguous."""
    import psutil

    family = socket.AF_INET6 if ":" in wildcard else socket.AF_INET
    every = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    own = {
        e.address for e in every if e.family == family and not is_loopback(e.address) and "%" not in e.address
    }
    if len(own) > 1:
        with contextlib.suppress(OSError):
            own = own & {str(found[4][0]) for found in socket.getaddrinfo(socket.gethostname(), 0)} or own
    if len(own) > 1:
        raise UsageError(
            f"this machine has several addresses ({', '.join(sorted(own))}): give --advertise-host"
        )
    return own.pop() if own else "::1" if ":" in wildcard else "127.0.0.1"


def address_facing(host: str) -> str:
    """This machine's address on the route to `host`. No packet is sent."""
    family, kind, _, _, target = socket.getaddrinfo(bare_host(host), 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])
