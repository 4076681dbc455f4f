"""Every way in which a client could hold a connection, or memory, without being served."""

import contextlib
import json
import select
import socket
import time

import pytest
from fastapi import Response

from pdserve.api.http import connections
from pdserve.api.http.uvicorn_server import MAX_PIPELINED
from tests.api.scripted import make_card, serve, wait_until

GET = b"GET /v1/models HTTP/1.1\r\nHost: test\r\n\r\n"
LARGE = 12 << 20  # more than a socket's buffers take


def post(length, path="/generate"):
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n".encode()


def whole_post(**body):
    data = json.dumps(body).encode()
    return post(len(data)) + data


def add_routes(app):
    app.get("/health")(lambda: "ok")
    app.get("/large")(lambda: Response(bytes(LARGE)))


@pytest.fixture
def start(small_tokenizer):
    with contextlib.ExitStack() as stack:

        def start(**settings):
            api = stack.enter_context(
                serve(small_tokenizer, make_card(small_tokenizer), add_routes, **settings)
            )

            def connect(data=b""):
                client = stack.enter_context(socket.socket())
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
                client.settimeout(30)
                client.connect(("127.0.0.1", api.port))
                with contextlib.suppress(ConnectionError):
                    client.sendall(data)
                return client

            return api, connect

        yield start


def until_closed(client):
    data = b""
    with contextlib.suppress(ConnectionError):
        while chunk := client.recv(1 << 20):
            data += chunk
    return data


def statuses(data):
    return [int(reply[:3]) for reply in data.split(b"HTTP/1.1 ")[1:]]


def test_connections_that_send_no_whole_request_are_closed(start, caplog):
    api, connect = start(request_read_timeout=0.3, keep_alive_timeout=0.3)
    cases = [
        (b"", []),
        (GET[:-2], [408]),
        (post(100) + b"{", [408]),
        (b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", [408]),
        (GET, [200]),
        (GET + GET[:10], [200, 408]),
        (post(1 << 30), [413]),
        (post(100, "/absent"), [404]),
    ]
    clients = [connect(data) for data, _ in cases]
    assert [statuses(until_closed(client)) for client in clients] == [expected for _, expected in cases]
    wait_until(lambda: not api.server.connections and "no complete request in time" in caplog.text)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("opening", "drip"),
    [(GET[:-2], b"a"), (post(10_000), b" "), (GET, b"\r\n"), (post(1 << 30), bytes(1 << 16))],
    ids=["headers", "body", "idle", "refused body"],
)
def test_a_trickle_does_not_keep_a_connection_open(start, opening, drip):
    _, connect = start(request_read_timeout=0.2, keep_alive_timeout=0.2)
    client = connect(opening)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            client.sendall(drip)
            time.sleep(0.02)


def test_a_steady_upload_and_a_slow_reply_outlast_the_time_outs(start):
    api, connect = start(request_read_timeout=0.5, keep_alive_timeout=0.5)
    api.backend.script = [5]
    waiting = connect(whole_post(text="a"))
    pieces = [b'{"prompt": "a"}', *[b" " * connections.PROGRESS_BYTES] * 12]
    client = connect(post(sum(map(len, pieces)), "/tokenize"))
    for piece in pieces:
        client.sendall(piece)
        time.sleep(0.1)
    assert statuses(client.recv(1000)) == [200]
    assert api.backend.running and not api.backend.cancelled
    waiting.close()


@pytest.mark.parametrize(
    "data",
    [
        GET[:-2] + b"A: " + b"a" * 40_000 + b"\r\n\r\n",
        GET[:-2] + b"A: " + b"a" * 40_000,
        GET[:-2] + b"A: a\r\n" * 200,
        b"GET /" + b"a" * 40_000 + b" HTTP/1.1\r\n\r\n",
        b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"A: a\r\n" * 200,
    ],
    ids=["long", "endless", "many", "url", "trailers"],
)
def test_oversized_headers_get_a_431(start, data):
    _, connect = start()
    reply = until_closed(connect(data))
    assert json.loads(reply.partition(b"\r\n\r\n")[2])["error"]["code"] == statuses(reply)[0] == 431


def test_large_headers_within_the_limit_pass_and_nonsense_gets_a_400(start):
    api, connect = start()
    for _ in range(3):
        assert api.http.get("/v1/models", headers={"Cookie": "a" * 30_000}).status_code == 200
    assert b"not valid HTTP" in until_closed(connect(b"\x16\x03\x01 hello"))


def test_pipelined_requests_are_answered_up_to_a_limit(start):
    _, connect = start()
    replies = until_closed(connect(GET * 500))
    assert statuses(replies) == [200] * MAX_PIPELINED


def test_a_client_that_pipelines_and_leaves_cancels_its_job(start):
    api, connect = start()
    api.backend.script = [5]
    client = connect(whole_post(text="a") + GET)
    wait_until(lambda: api.backend.running)
    client.close()
    wait_until(lambda: api.backend.cancelled)


@pytest.mark.parametrize("closing", [b"", b"Connection: close\r\n"])
def test_a_whole_reply_that_is_not_read_is_cut_off(start, closing, caplog):
    api, connect = start(stream_stall_timeout=0.2, request_read_timeout=0.4)
    client = connect(b"GET /large HTTP/1.1\r\n" + closing + b"\r\n")
    wait_until(lambda: "did not read a reply" in caplog.text)
    assert len(until_closed(client)) < LARGE and not api.server.connections


def test_unread_replies_share_a_budget_that_one_alone_may_exceed(start):
    api, connect = start(max_buffered_bytes=1 << 20, request_read_timeout=0.4)
    clients = [connect(b"GET /large HTTP/1.1\r\nConnection: close\r\n\r\n") for _ in range(3)]
    assert all(client.recv(1) for client in clients)
    wait_until(lambda: len(api.server.connections) == 1)
    assert sorted(len(until_closed(client)) > LARGE for client in clients) == [False, False, True]


@pytest.mark.parametrize("data", [b"", GET[:-2], GET, post(100)], ids=["silent", "headers", "idle", "body"])
def test_at_the_limit_those_that_wait_make_way(start, data):
    api, connect = start(max_connections=4)
    clients = [connect(data) for _ in range(100)]
    assert api.post("/generate", text="a").status_code == 200
    assert len(api.server.connections) <= 4 + connections.SPARE_CONNECTIONS
    assert 408 not in statuses(until_closed(clients[0]))


def test_a_full_server_says_503_keeps_its_replies_and_stays_healthy(start):
    api, connect = start(max_connections=3)
    api.backend.script = [5]
    clients = [connect(whole_post(text="a")) for _ in range(3)]
    wait_until(lambda: len(api.backend.running) == 3)
    for _ in range(100):
        connect()
    refused = api.post("/generate", text="a")
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert api.http.get("/health").status_code == 200 and not api.backend.cancelled
    clients[0].close()
    wait_until(lambda: api.http.get("/v1/models").status_code == 200)


def test_bodies_share_a_budget_and_the_largest_make_way(start):
    api, connect = start(max_request_bytes=1 << 20, max_buffered_bytes=1 << 20)
    large = b'{"prompt": "a"}'.ljust(1 << 19)
    first = connect(post(len(large), "/tokenize") + large[:-1])
    assert api.http.get("/health").status_code == 200
    others = [connect(post(len(large), "/tokenize") + large[:-1]) for _ in range(3)]
    for _ in range(2):
        refused, _, _ = select.select(others, [], [], 30)
        assert statuses(refused[0].recv(1000)) == [503]
        others.remove(refused[0])
    assert api.post("/generate", text="a").status_code == 200
    first.sendall(large[-1:])
    assert statuses(first.recv(1000)) == [200]
    others[0].close()
    for _ in range(3):  # every byte has been given back
        assert api.http.post("/tokenize", content=large.ljust(1 << 20)).status_code == 200
