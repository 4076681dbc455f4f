"""A plan's commands and Helm values start as they are."""

import secrets
import shlex
from string import Template

import pytest
import yaml

from pdserve.bench.results.format import Slo
from pdserve.sim.config import Hardware, Layout, Parallel
from pdserve.sim.planning.candidates import Bound, Deployment, Family
from pdserve.sim.planning.launch import Launch
from tests.external.deploy.tools import render_chart
from tests.support.cluster import Cluster, free_port
from tests.support.models import make_model

pytestmark = pytest.mark.slow

SETS = Parallel(2, 2, 2, ep_num_redundant_experts=2, enable_two_batch_overlap=True)
PLACES = ("host", "port", "registry")  # the chart fixes these for a pod
FLAGS = ["--device=cpu", "--skip-tokenizer-init", "--max-total-tokens=1024", "--max-running-requests=4"]


def launch(model, prefill, decode, gpus_per_host, flags=FLAGS, **hardware):
    deployment = Deployment(Family(decode, prefill, 64, "adaptive"), Layout(1, 1, 0, 64), Bound(1, "", 1))
    return Launch(
        deployment, model, flags, Slo(60_000, None, 5000.5), Hardware(gpus_per_host=gpus_per_host, **hardware)
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return make_model(tmp_path_factory.mktemp("a model"), "Qwen3Moe", **experts)


def test_one_hosts_command(model):
    _, *words = shlex.split(launch(model, Parallel(), Parallel(2, ep_size=2), 8).commands())
    with Cluster() as cluster:
        cluster.run(*words, "--port", cluster.port)
        cluster.wait_ready(workers=2)
        assert len(cluster.generate([1, 2, 3], 4)) == 4


def test_several_hosts_commands(model):
    """Only the addresses are replaced, to keep to free ports of loopback."""
    with Cluster() as cluster:
        text = launch(model, Parallel(), SETS, 1).commands().replace("0.0.0.0", "127.0.0.1")
        text = text.replace(":30000", f":{cluster.port}").replace(":29500", f":{free_port()}")
        router, prefill, decode = (Template(line) for line in text.splitlines() if not line.startswith("#"))
        places = {"ROUTER": "127.0.0.1", "FIRST_HOST": "127.0.0.1", "FIRST_GPU": 0}
        secret = {"PDSERVE_CLUSTER_SECRET": secrets.token_hex(32), "PDSERVE_PORT": str(cluster.port)}
        for line, node in ((router, 0), (prefill, 0), (decode, 0), (decode, 1)):
            cluster.run(*shlex.split(line.substitute(places, NODE_RANK=node))[1:], env=secret)
        cluster.wait_ready(workers=3)
        assert len(cluster.generate([1, 2, 3], 4)) == 4


def test_the_charts_settings_from_the_helm_values(model, tmp_path):
    objects = render_chart(launch(model, Parallel(), SETS, 8).helm_values())
    with Cluster() as cluster:
        for part in ("router", "prefill", "decode"):
            settings = yaml.safe_load(objects["ConfigMap", f"demo-{part}"]["data"]["pdserve.yaml"])
            settings = {name: value for name, value in settings.items() if not name.endswith(PLACES)}
            settings |= {"port": cluster.port} if part == "router" else {"registry": cluster.url}
            (path := tmp_path / f"{part}.yaml").write_text(yaml.safe_dump(settings))
            cluster.run("router" if part == "router" else "worker", "--config", path)
        cluster.wait_ready(workers=3)
        assert len(cluster.generate([1, 2, 3], 4)) == 4


def test_only_a_pool_that_dispatches_gets_nixl_and_hosts():
    values = launch("m", Parallel(8), Parallel(16, 16, 16), 8, moe_a2a_backend="nixl").helm_values()
    objects = render_chart(values)
    files = (objects["ConfigMap", f"demo-{role}"]["data"]["pdserve.yaml"] for role in ("prefill", "decode"))
    assert [yaml.safe_load(each).get("moe-a2a-backend") for each in files] == [None, "nixl"]
    assert objects["LeaderWorkerSet", "demo-decode"]["spec"]["leaderWorkerTemplate"]["size"] == 2
