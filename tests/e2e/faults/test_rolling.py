"""Rolling both pools to other weights under load, with etcd, two routers and a second model."""

import signal
import threading
from collections import Counter

import pytest

from tests.e2e.faults.rig import Rig, prompts_of
from tests.registry.etcd_server import Etcd
from tests.support.cluster import Cluster, generate_body, wait_for
from tests.support.models import Reference, make_model

TOKENS = 20


def metrics_of(router):
    with router.open("/metrics") as response:
        return response.read().decode()


@pytest.mark.slow
@pytest.mark.parametrize("order", [("prefill", "decode"), ("decode", "prefill")], ids="-then-".join)
def test_no_request_fails_or_mixes_weights(wordless, tmp_path, order):
    folders = {"v1": wordless[0], "v2": make_model(tmp_path, seed=1)}
    references = {"v1": wordless[1], "v2": Reference(folders["v2"])}
    prompts, seen, stop = prompts_of("rolling", 3, 40, 90), Counter(), threading.Event()
    with Etcd() as etcd, Rig(*wordless) as rig, Cluster() as other:

        def worker(mode, version, name="chat"):
            named = ("--served-model-name", name, "--weight-version", version, "--registry", etcd.url)
            # One request at a time, so that a queue forms at the routers.
            return rig.worker(mode, "--model-path", folders[version], *named, "--max-running-requests", 1)

        def ask(router, model, prompt):
            status, reply = router.call("/generate", generate_body(prompt, TOKENS) | {"model": model})
            assert status == 200, reply
            return reply["meta_info"]["weight_version"], tuple(prompt), tuple(reply["output_ids"])

        def client(router, prompt):
            while not stop.is_set():
                seen[ask(router, "chat", prompt)] += 1

        def serve_a_while():
            before = seen.total()
            wait_for(lambda: seen.total() > before + 8 or any(each.done() for each in clients))

        def is_ready(process):
            return all(
                any(each["pid"] == process.pid and each["state"] == "ready" for each in router.workers())
                for router in (rig, other)
            )

        for router in rig, other:
            router.add_router("--registry", etcd.url, "--models", "chat,second:itl=0.001", "--max-retries", 0)
        old = {mode: worker(mode, "v1") for mode in order}
        worker("null", "v2", "second")
        for router in rig, other:
            router.wait_ready(workers=3)
            wait_for(lambda router=router: router.call("/health_generate?model=chat")[0] == 200)
        clients = [rig.submit(client, router, prompt) for router in (rig, other) for prompt in prompts]
        try:
            for mode in order:
                serve_a_while()
                old[mode].send_signal(signal.SIGTERM)
                assert old[mode].wait() == 0
                new = worker(mode, "v2")
                wait_for(lambda new=new: is_ready(new), 60)
            serve_a_while()
        finally:
            stop.set()
        for each in clients:
            each.result()
        seen[ask(other, "second", prompts[0])] += 1
        assert {version for version, _, _ in seen} == {"v1", "v2"}
        for version, prompt, reply in seen:
            assert references[version].choices(list(prompt), list(reply)) == list(reply)

        assert [model["id"] for model in rig.call("/v1/models")[1]["data"]] == ["chat", "second"]
        for line in (
            'pdserve_model_slo_requests_total{model="second",verdict="missed",version="v2"} 1.0',
            'pdserve_model_slo_requests_total{model="chat",verdict="met",version="v1"}',
            'pdserve_model_workers_needed{model="second",role="colocated"}',
        ):
            wait_for(lambda line=line: line in metrics_of(other))
        assert rig.call("/generate", generate_body([5], 1) | {"model": "third"})[0] == 404
        with rig.open("/v1/completions", {"model": "chat@v2", "prompt": [5], "max_tokens": 1}) as response:
            assert response.headers["x-pdserve-weight-version"] == "v2"
            assert b'"system_fingerprint":"v2"' in response.read()
        assert rig.call("/traffic", {"model": "chat", "shares": {"v2": 9, "v3": 1}})[0] == 200
        wait_for(lambda: other.call("/traffic")[1][0]["shares"] == {"v2": 9, "v3": 1})
        assert list(other.call("/traffic")[1][0]["versions"]) == ["v2"]
