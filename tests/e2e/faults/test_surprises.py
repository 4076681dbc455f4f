"""Workers that disagree, odd addresses, stray messages and very large events."""

import json
import math
import re
import socket
from contextlib import contextmanager, suppress

import msgspec
import pytest
import zmq

from pdserve.common.errors import Refused
from pdserve.common.messages import (
    Cancel,
    Commit,
    Drained,
    Envelope,
    Export,
    Frame,
    Grant,
    Import,
    Offer,
    Ping,
    Redirect,
    Revoke,
    Status,
    Submit,
    ToRouter,
    Withdraw,
)
from pdserve.common.net.address import split_address
from pdserve.common.net.secret import AccessConfig
from pdserve.common.net.zeromq import dialling_socket
from pdserve.common.peers import WorkerInfo, WorkerRef
from pdserve.common.request import Sampling, Timings
from pdserve.registry.directory import read_registration
from tests.e2e.faults.rig import Rig, prompts_of
from tests.engine.test_nonfinite import damaged
from tests.router.metrics.helpers import Metrics
from tests.support.cluster import free_port, generate_body, wait_for
from tests.support.models import make_model, random_prompt


@contextmanager
def session(address, secret=None):
    """A control connection to one of the test's workers, as a router has."""
    with zmq.Context() as context, dialling_socket(context, address, 0, AccessConfig(secret)) as dealer:
        dealer.connect(f"tcp://{address}")
        yield dealer


def exchange(dealer, *messages, seconds=20):
    """The worker's next message, or None."""
    for message in messages:
        dealer.send(msgspec.msgpack.encode(message))
    return msgspec.msgpack.decode(dealer.recv(), type=ToRouter) if dealer.poll(seconds * 1000) else None


def test_a_worker_that_differs_is_refused_with_both_values(rig, tmp_path):
    rig.start("prefill", "decode")
    other_weights = make_model(tmp_path, seed=1)
    for flags, says in [
        (("--page-size", 32), r"page.size is 16 on \S+ but 32 on"),
        (("--kv-cache-dtype", "fp8_e4m3"), r"is \S*float32 on \S+ but \S*8_e4m3"),
        (("--model-path", other_weights), r"weights\D* is \w+ on \S+ but \w+ on"),
    ]:
        odd = rig.worker("decode", *flags)
        about = wait_for(lambda odd=odd: rig.about(odd), 60)
        assert about["state"] == "refused"
        assert re.search(says, about["problem"]), about["problem"]
        wait_for(lambda odd=odd, about=about: about["problem"] in odd.log)
        rig.ask(prompts_of("beside", 2, 40), 3)
        odd.kill()


def test_logits_that_are_not_finite_give_a_500_with_no_retry_and_are_counted(rig, tmp_path):
    model = damaged(tmp_path, "model.layers.0.mlp.up_proj.weight", (5, 3), math.nan)
    rig.start("prefill", "decode", flags=("--model-path", model))
    status, reply = rig.call("/generate", generate_body(random_prompt("nan", 40), 6))
    assert (status, "not finite" in reply["error"]["message"]) == (500, True)
    status, reply = rig.call("/health_generate")
    assert (status, "not finite" in reply["error"]["message"]) == (503, True)
    wait_for(lambda: Metrics.of(rig)("worker_nonfinite_logits_total") == 2)
    assert Metrics.of(rig)("failovers_total") == 0
    rig.check_clean()


def test_a_worker_of_the_first_protocol_is_told_how_to_upgrade():
    old = msgspec.json.encode(WorkerInfo("old", "127.0.0.1:1", "decode", 1, "", {}, 64, 16, 4, 4, protocol=1))
    with pytest.raises(Refused, match="2 on the router but 1 on old: upgrade every router and worker"):
        read_registration(old, AccessConfig().sign(old), None, AccessConfig())


@pytest.mark.slow
def test_a_stray_worker_that_reaches_a_new_router_first_gives_way_to_the_others(rig):
    healthy = rig.start("prefill", "decode")
    for worker in healthy:
        worker.freeze()
    rig.router.kill()
    stray, rig.router = rig.worker("decode", "--page-size", 32), rig.add_router()
    wait_for(lambda: rig.call("/health")[0] and rig.about(stray).get("state") == "ready", 60)
    for worker in healthy:
        worker.wake()
    wait_for(lambda: [rig.about(w).get("state") for w in (*healthy, stray)] == ["ready", "ready", "refused"])
    rig.wait_ready(workers=2)
    rig.ask(prompts_of("majority", 2, 40), 3)


@pytest.mark.slow
def test_stray_messages_on_our_own_ports_change_nothing(rig):
    ports = [free_port(), free_port()]
    rig.router = rig.add_router()
    workers = [rig.worker(m, "--transfer-port", p) for m, p in zip(("prefill", "decode"), ports, strict=True)]
    rig.heal()
    workers[1].pace(0.05)
    stream = rig.begin(random_prompt("steady", 100), 600).reach(2)
    listed = rig.workers()
    for port in ports + [split_address(worker["address"])[1] for worker in listed]:
        for stray in (
            b"GET / HTTP/1.1\r\nHost: t\r\n\r\n",
            b"PDK1\0\0\0\x40cut",
            b"\xff\0\0\0\0\0\0\0\1\x7f\3",
        ):
            with socket.create_connection((rig.host, port)) as client, suppress(ConnectionError):
                client.sendall(stray)
    submit = Submit("twice", 1, [5, 6, 7], 3, Sampling(1))
    for worker, other in (listed, listed[::-1]):
        expired = [
            Offer("old", 1, 5, "tcp"),
            Grant("old", 1, 9999, [(0, [1 << 30])], 5),
            Commit("old", 9999, b"", 0, [1], None, None, Timings()),
            Withdraw("old", 1),
            Revoke("old", 1, 9999),
            Drained(9999),
        ]
        letters = [Envelope(WorkerRef("gone", other["address"]), worker["id"], body) for body in expired]
        with session(worker["address"]) as dealer:
            for frame in (b"", b"\xc1", msgspec.msgpack.encode(submit)[:-4]):
                dealer.send(frame)
            late = [Cancel("old", 1), Redirect("old", 1, Export("old"))]
            assert isinstance(exchange(dealer, *letters, *late, Ping()), Status)
            waiting = Submit("waits", 1, [5], 1, Sampling(9), Import("key"))
            refusal = exchange(
                dealer, waiting, waiting, Submit("same key", 1, [5], 1, Sampling(9), Import("key"))
            )
            assert [(output.request, output.event) for output in refusal.outputs] == [("same key", "error")]
            assert exchange(dealer, Submit("bad", 1, [1 << 30], 1, Sampling(1))).outputs[0].event == "error"
            assert isinstance(exchange(dealer, Cancel("waits", 1), submit), Frame)
    workers[1].pace(0)
    stream.finish()
    assert " leaves " not in rig.router.log
    rig.check_clean()


@pytest.mark.slow
def test_an_event_of_over_a_megabyte_arrives_whole(rig):
    rig.start("prefill", "decode", flags=("--chunked-prefill-size", 512))
    scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    body = generate_body(random_prompt("large", 2000), 2) | scored
    with rig.open("/generate", body | {"stream": True}) as response:
        last = [line for line in response if line.startswith(b"data: {")][-1]
    assert len(last) > 1 << 20
    streamed, plain = json.loads(last[6:]), rig.call("/generate", body)[1]
    assert (streamed["text"], streamed["output_ids"]) == (plain["text"], plain["output_ids"])
    assert streamed["meta_info"]["input_top_logprobs"] == plain["meta_info"]["input_top_logprobs"]


def test_the_cluster_on_ipv6(wordless):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with Rig(*wordless, host="::1") as rig:
        flags = ("--host", "::1", "--disaggregation-transfer-backend", "tcp")
        _, decode = rig.start("prefill", "decode", flags=flags)
        rig.ask(prompts_of("six", 2, 100), 5)
        assert rig.count(decode, "kv_bytes_received") > 0
        assert rig.about(decode)["address"].startswith("[::1]:")


@pytest.mark.slow
def test_a_closed_port_is_named_and_never_ready(rig):
    rig.router, port = rig.add_router(), free_port()
    rig.worker("null", "--advertise-host", "127.0.0.2", "--disaggregation-bootstrap-port", port)
    wait_for(lambda: f"127.0.0.2:{port}" in str(rig.call("/health")[1]), 60)
    assert rig.call("/health")[0] == 503
