"""Clients cannot hold the threads or the memory of a worker through its --metrics-port."""

import contextlib
import socket
import time

import pytest

from pdserve.common.net.address import listen
from pdserve.observe import probe_server


@pytest.fixture
def connect():
    listener = listen("127.0.0.1", 0, "--metrics-port")
    with (
        probe_server.serve_probes(listener, lambda path: (200, path.encode())),
        contextlib.ExitStack() as stack,
    ):
        yield lambda: stack.enter_context(socket.create_connection(listener.getsockname(), 30))


def test_silent_connections_make_way_for_a_probe(connect, monkeypatch):
    monkeypatch.setattr(probe_server, "CONNECTION_SECONDS", 600)
    monkeypatch.setattr(probe_server, "MAX_CONNECTIONS", 4)
    silent = [connect() for _ in range(10)]
    probe = connect()
    probe.sendall(b"GET /health?a=b HTTP/1.1\r\nHost: test\r\n\r\n")
    assert probe.makefile("rb").read().endswith(b"\r\n\r\n/health")
    assert [client.recv(1) for client in silent[:6]] == [b""] * 6


@pytest.mark.parametrize(("seconds", "drip"), [(0.2, b"a"), (600, b"a" * 4096)], ids=["slow", "large"])
def test_endless_headers_are_cut_off(connect, monkeypatch, seconds, drip):
    monkeypatch.setattr(probe_server, "CONNECTION_SECONDS", seconds)
    client = connect()
    client.sendall(b"GET /health HTTP/1.1\r\n")
    with pytest.raises(ConnectionError):
        for _ in range(90):
            client.sendall(b"A: " + drip + b"\r\n")
            time.sleep(0.05)
