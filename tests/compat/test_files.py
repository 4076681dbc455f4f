"""Files that the release wrote: today's commands open them, and write every field of them."""

import json
import re
import socket
import threading
from base64 import b64decode, b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.compat.pins import FILES, WORKER_ID, assert_kept, assert_still_written, stored, values
from tests.registry.etcd_server import Etcd
from tests.support.cluster import Cluster, Process, wait_for
from tests.support.models import make_model

ENGINE = "--model-path {model} --skip-tokenizer-init --device cpu --max-running-requests 2"
LOAD = "--input-len 100 --output-len 4 --num-requests 4 --slo-ttft-ms 500 --slo-itl-ms 100"
WRITERS = {
    "profile.json": f"bench profile {ENGINE} --context-length 160 --chunked-prefill-size 64",
    "engine.json": f"bench engine {ENGINE} --row 2x8/3",
    "speculation.json": f"bench speculation {ENGINE} --speculative-algorithm STANDALONE "
    "--speculative-draft-model-path {model} --workload round --tokens 8 --repeats 1",
    "transfer.json": "bench transfer --shape 0.6b --tokens 1 --repeats 1 --transport tcp",
    "simulate.json": f"simulate {LOAD} --rate 5",
    "sweep.json": f"simulate {LOAD} --sweep-rates 2,4",
    "plan.json": "plan --gpus 2 --jobs 1 --input-len 4000 --output-len 4 --num-requests 20 --slo-ttft-ms 500",
    "report.json": "bench report {files}/serve.json {files}/sweep.json --output {folder}",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("compat"))


@pytest.fixture
def written_by(tmp_path):
    def run(line, **places):
        words = [word.format(files=FILES, folder=tmp_path, **places) for word in line.split()]
        process = Process(*words, "--json", tmp_path / "written.json")
        assert process.popen.wait(240) == 0, process.log
        return (tmp_path / "written.json").read_text().replace(f"{FILES}/", "")

    return run


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "report.json"])
def test_a_command_still_writes_every_field(name, model, written_by):
    assert_still_written(name, lambda: written_by(WRITERS[name], model=model), model)


def test_stored_results_give_the_same_report(written_by):
    text = written_by(WRITERS["report.json"])
    assert_still_written("report.json", lambda: text)
    assert_kept("report", values(json.loads(text)), values(stored("report.json")))


def test_a_stored_profile_opens_whole(written_by):
    refitted, profile = (
        json.loads(written_by("bench profile --refit {files}/profile.json")),
        stored("profile.json"),
    )
    del profile["steps"]  # fitted again
    assert_kept("profile", values(refitted), values(profile))
    simulated = written_by(
        "simulate --profile {files}/profile.json --input-len 20 --output-len 4 --num-requests 4"
    )
    assert json.loads(simulated)["summary"]["completed"] == 4


def test_a_stored_status_opens_whole(written_by):
    class Release(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write((FILES / "status.json").read_bytes())

    with HTTPServer(("127.0.0.1", 0), Release) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        shown = written_by(f"status --url http://127.0.0.1:{server.server_port}")
    assert_kept("status", values(json.loads(shown)), values(stored("status.json")))


def ask_etcd(etcd, verb, **texts):
    body = {name: b64encode(text.encode()).decode() for name, text in texts.items()}
    return Cluster(port=etcd.port).call(f"/v3/kv/{verb}", body)[1] or {}


def test_an_etcd_record_is_still_written_and_read(model):
    with Etcd() as etcd, Cluster() as cluster, socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ("--registry", etcd.url, "--skip-tokenizer-init", "--disaggregation-transfer-backend", "tcp")
        cluster.add_worker(model, "decode", *flags)
        (found,) = wait_for(lambda: ask_etcd(etcd, "range", key="/", range_end="0").get("kvs"), 120)
        key, record = (b64decode(found[part]).decode() for part in ("key", "value"))
        assert_still_written("etcd-record.json", lambda: record, model)
        assert_kept("etcd key", [WORKER_ID.sub("WORKER", key)])

        cluster.processes[0].stop()
        old = stored("etcd-record.json")
        name, old["worker"]["address"] = old["worker"]["id"], f"127.0.0.1:{silent.getsockname()[1]}"
        ask_etcd(etcd, "put", key=WORKER_ID.sub(name, key), value=json.dumps(old))
        router = cluster.add_router("--registry", etcd.url)

        def is_understood():
            """Its worker is listed; or, once the wire protocol has changed, is refused for that alone."""
            listed = [worker["id"] for worker in cluster.call("/workers")[1] or ()]
            return name in listed or re.search(rf"protocol version is \d+ .* but 1 on {name}", router.log)

        wait_for(is_understood, 60, lambda: router.log)
