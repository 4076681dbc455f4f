"""What only tcp and local do: check tickets, authenticate, and survive strangers on their sockets."""

import contextlib
import dataclasses
import os
import queue
import socket
import struct
import threading
from pathlib import Path

import msgspec
import pytest

from pdserve.bench.micro.transfer.pool import SyntheticPool
from pdserve.common.errors import UsageError
from pdserve.common.net.address import split_address
from pdserve.transfer.catalog import open_transports
from pdserve.transfer.gate import PROBE_TICKET
from pdserve.transfer.io.send_queues import Declined
from pdserve.transfer.io.wire import (
    MAGIC,
    Ack,
    Challenge,
    ChallengeResponse,
    ClientHello,
    Wire,
    WriteHeader,
    introduce,
)
from pdserve.transfer.plan import Span, plan_pages
from pdserve.transfer.transport import TransportContext, WriteResult
from tests.transfer.peers import PAGE_BYTES, PAGES, private_network, until

SIZE = 1 << 20


class End:
    def __init__(self, transport, name, **settings):
        self.id, self.pool = name, SyntheticPool(8, SIZE, "cpu")
        self.pool.fill(name, range(9))
        context = TransportContext(name, self.pool.regions, self.pool.gate, **{"timeout": 60} | settings)
        self.transport = open_transports(transport, context)[transport]
        self.endpoint = self.transport.endpoint
        self.pool.gate.open(1, self.pool.pages)

    def start(self, to, ticket, pages):
        results = queue.SimpleQueue()
        self.transport.write(to.id, to.endpoint, ticket, plan_pages("kv", SIZE, pages, pages), results.put)
        return results

    def write(self, to, ticket=1, pages=range(1, 9)):
        return self.start(to, ticket, pages).get(timeout=60)

    def contents(self):
        return self.pool.checksums(self.pool.pages)

    def dial(self):
        if self.endpoint.transport == "tcp":
            return socket.create_connection(split_address(self.endpoint.details.decode()))
        sock = socket.socket(socket.AF_UNIX)
        sock.connect(b"\0" + self.endpoint.details)
        return sock


@pytest.fixture(params=["tcp", "local"])
def transport(request):
    return request.param


@pytest.fixture
def end(transport):
    with contextlib.ExitStack() as stack:

        def make(name, **settings):
            made = End(transport, name, **settings)
            stack.callback(made.transport.close)
            return made

        yield make


only_tcp = pytest.mark.parametrize("transport", ["tcp"])


def hung_up(sock):
    sock.settimeout(60)
    with contextlib.suppress(ConnectionResetError):
        while sock.recv(4096):
            pass
    return True


def test_a_refused_ticket_does_not_poison_the_writes_around_it(end):
    sender, receiver = end("p"), end("d")
    receiver.pool.gate.open(2, [1, 2])
    before = receiver.contents()
    writes = [(9, range(1, 9)), (1, [5]), (2, [3]), (PROBE_TICKET, [4]), (1, [6]), (PROBE_TICKET, [0])]
    results = [sender.start(receiver, ticket, pages) for ticket, pages in writes]
    errors = [result.get(timeout=60).error for result in results]
    assert [error is None for error in errors] == [False, True, False, False, True, True]
    assert "given this hand-off up" in errors[0] and "outside the granted pages" in errors[2]
    assert receiver.contents() == before[:4] + sender.contents()[4:6] + before[6:]


@only_tcp
def test_a_ticket_closes_at_once_while_its_sender_stalls_and_the_rest_is_discarded(end):
    receiver = end("d")
    with receiver.dial() as sock:
        wire = Wire(sock, 60)
        introduce(wire, "p", "d", None)
        wire.send(WriteHeader(1, [Span("kv", 0, SIZE, 8)]))
        sock.sendall(b"half")
        until(lambda: receiver.pool.load(1)[:4] == b"half")
        assert receiver.pool.gate.close(1) == 4
        before = receiver.contents()
        sock.sendall(b"late")
        with pytest.raises(Declined):
            wire.receive(Ack)
        wire.send(WriteHeader(PROBE_TICKET, [Span("kv", 0, 0, 4)]))
        sock.sendall(b"next")
        wire.receive(Ack)
    assert (receiver.contents(), receiver.pool.load(0)[:4]) == (before, b"next")


@pytest.mark.parametrize(("ours", "theirs"), [(b"a", b"a"), (b"a", b"b"), (b"a", None), (None, b"a")])
def test_both_ends_need_the_same_secret(end, ours, theirs):
    sender, receiver = end("p", secret=ours), end("d", secret=theirs)
    error = sender.write(receiver).error
    assert error is None if ours == theirs else "secret differs" in error
    assert (sender.contents() == receiver.contents()) == (ours == theirs)


def test_the_receiver_checks_the_proof_itself(end):
    with end("d", secret=b"a").dial() as sock:
        wire = Wire(sock, 60)
        wire.send(ClientHello("p", "d", bytes(32)))
        wire.send(ChallengeResponse(wire.receive(Challenge).proof))  # its own proof is not the sender's
        with pytest.raises(Declined, match="secret"):
            wire.receive(Ack)
        assert hung_up(sock)


def frame(body):
    return struct.pack("!4sI", MAGIC, len(body)) + body


GARBAGE = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "truncated": frame(b"x" * 100)[:50],
    "huge": struct.pack("!4sI", MAGIC, 2**32 - 1),
    "not-msgpack": frame(b"\xc1" * 9),
    "bad-text": frame(b"\x82\xa4type\xa5Hello\xa6sender\xa1\xff"),
    "nested": frame(b"\x82\xa1x" + b"\x91" * 100000),
    "error": frame(msgspec.msgpack.encode(Ack("no"))),
    "oversized-write": frame(msgspec.msgpack.encode(WriteHeader(1, [Span("kv", 0, SIZE, 2**62)]))),
}


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_garbage_is_dropped_and_serving_goes_on(end):
    sender, receiver = end("p"), end("d")
    before = receiver.contents()
    for garbage in GARBAGE.values():
        for greeted in (False, True):
            with receiver.dial() as sock:
                if greeted:
                    introduce(Wire(sock, 60), "p", "d", None)
                sock.sendall(garbage)
                if garbage is GARBAGE["truncated"]:
                    sock.shutdown(socket.SHUT_WR)
                assert hung_up(sock)
    assert receiver.contents() == before
    assert sender.write(receiver) == WriteResult()


def test_a_silent_stranger_is_dropped(end):
    with end("d", timeout=0.2).dial() as sock:
        assert hung_up(sock)


def test_the_socket_count_stays_flat_and_close_leaves_nothing(end):
    sender, receiver = end("p"), end("d")
    descriptors, threads = len(os.listdir("/proc/self/fd")), set(threading.enumerate())
    for _ in range(1000):
        results = queue.SimpleQueue()
        sender.transport.write("d", receiver.endpoint, 1, [Span("kv", 0, SIZE, 64)], results.put)
        assert results.get(timeout=60) == WriteResult()
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 8
    sender.transport.close()
    receiver.transport.close()
    assert len(os.listdir("/proc/self/fd")) < descriptors
    until(lambda: set(threading.enumerate()) <= threads)
    assert "closed" in sender.write(receiver).error


def test_a_sender_that_the_receiver_forgot_connects_again(end):
    sender, receiver = end("p"), end("d")
    assert sender.write(receiver) == WriteResult()
    receiver.transport.forget("p")
    assert sender.write(receiver) == WriteResult()


@only_tcp
def test_ipv6(end):
    with private_network():
        try:
            sender, receiver = (end(name, host="::1", advertise_host="::1") for name in "pd")
        except UsageError:
            pytest.skip("this kernel has no IPv6")
        assert receiver.endpoint.details.startswith(b"[::1]:")
        assert sender.write(receiver) == WriteResult()
    assert sender.contents() == receiver.contents()


@only_tcp
def test_a_closed_port_and_a_taken_one_are_named(end):
    sender, receiver = end("p"), end("d")
    address = receiver.endpoint.details.decode()
    with pytest.raises(UsageError, match="--transfer-port"):
        end("other", port=split_address(address)[1])
    receiver.transport.close()
    assert address in sender.write(receiver).error


def test_local_has_one_scope_exactly_where_it_works(spawn):
    with private_network():
        here = spawn("local", pages=1)
    there, beside = spawn("local", pages=1), spawn("local", pages=1)
    assert there.endpoint[4] == beside.endpoint[4]
    error, _ = here.write(there, [1], [1])
    assert (error is None) == (here.endpoint[4] == there.endpoint[4])


def test_local_lets_go_of_a_dead_senders_pool(spawn):
    sender, receiver = spawn("local"), spawn("local")
    maps = Path(f"/proc/{receiver.process.pid}/maps")
    assert sender.write(receiver, [1], [1]) == (None, True)
    assert maps.read_text().count("pdserve-kv") == 4  # each side has a pool and a probe buffer
    sender.kill()
    until(lambda: maps.read_text().count("pdserve-kv") == 2)


@pytest.mark.gpu
def test_local_lets_go_of_a_dead_senders_gpu_memory(spawn):
    import torch

    receiver, pages = spawn("local", "cuda"), (20 << 30) // PAGE_BYTES
    sender = spawn("local", "cuda", pages=pages)
    assert sender.write(receiver, [pages], [1]) == (None, True)
    free = torch.cuda.mem_get_info()[0]
    sender.kill()
    until(lambda: torch.cuda.mem_get_info()[0] > free + (16 << 30), seconds=20)


@pytest.mark.gpu
def test_tcp_joins_a_gpu_and_a_host(spawn):
    gpu, host, pages = spawn("tcp", "cuda"), spawn("tcp", "cpu"), range(1, PAGES + 1)
    for seed, (sender, receiver) in enumerate([(gpu, host), (host, gpu)]):
        sent = sender.ask("fill", seed)
        assert sender.write(receiver, pages, pages) == (None, True)
        assert receiver.ask("checksums")[1:] == sent[1:]


def test_local_needs_shareable_memory():
    pool = SyntheticPool(1, 4096, "cpu")
    context = TransportContext("p", {"kv": dataclasses.replace(pool.region, fd=None)}, pool.gate)
    with pytest.raises(UsageError, match="use tcp"):
        open_transports("local", context)
