"""The Helm chart: rendered, installed on a real API server, and its containers run on separate hosts."""

import base64
import json
import os
import secrets
import subprocess
from collections import deque
from contextlib import ExitStack

import pytest
import yaml

from pdserve import __version__
from tests.external.deploy.hosts import Network, answers, image_entrypoint, relocate
from tests.external.deploy.tools import CHART, LEAST_VALUES, helm_template, render_chart, run, tool
from tests.router.metrics.helpers import Metrics
from tests.support.cluster import START_SECONDS, Cluster, free_port, wait_for
from tests.support.models import random_prompt

EVERYTHING = {
    "image": {"repository": "example.test/pdserve", "tag": "1", "pullSecrets": ["pull"]},
    "settings": {"max_total_tokens": 2_000_000, "drain-timeout": 300},
    "secrets": {"apiKey": "a", "adminApiKey": "b", "hfToken": "c", "etcdPassword": "d"},
    "router": {
        "service": {"type": "NodePort", "port": 80, "annotations": {"a": "b"}},
        "volumes": [{"name": "tls", "secret": {"secretName": "etcd"}}],
        "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
    },
    "worker": {
        "rdma": {"resource": "rdma/shared"},
        "settings": {"page-size": 32},
        "cacheClaim": "models",
        "runtimeClassName": "nvidia",
        "podAnnotations": {"k8s.v1.cni.cncf.io/networks": "roce"},
        "env": [{"name": "A", "value": "1"}],
        "volumes": [{"name": "weights", "hostPath": {"path": "/weights"}}],
        "volumeMounts": [{"name": "weights", "mountPath": "/weights"}],
    },
    "prefill": {"replicas": 3, "gpu": {"count": 2}, "nodeSelector": {"pool": "prefill"}},
    "decode": {"autoscaling": {"enabled": True}, "settings": {"max-total-tokens": 4096}},
    "colocated": {"replicas": 1},
    "kvStore": {"enabled": True, "image": "example.test/kv:1"},
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
}


def pod_of(objects, component):
    if group := objects.get(("LeaderWorkerSet", f"demo-{component}")):
        return group["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]
    return objects["Deployment", f"demo-{component}"]["spec"]["template"]["spec"]


def test_a_pool_of_several_hosts_is_a_leader_worker_set():
    sets = {"hosts": 2, "gpu": {"count": 4}, "settings": {"tp_size": 8, "attn-dp-size": 4}}
    objects = render_chart({"decode": sets | {"autoscaling": {"enabled": True}}})
    assert objects["LeaderWorkerSet", "demo-decode"]["spec"]["leaderWorkerTemplate"]["size"] == 2
    assert [name for kind, name in objects if kind == "Deployment" and "decode" in name] == []
    ports = pod_of(objects, "decode")["containers"][0]["ports"]
    assert [port["containerPort"] for port in ports if "http" in port["name"]] == [9400, 9402]
    scaler = objects["HorizontalPodAutoscaler", "demo-decode"]["spec"]
    assert scaler["scaleTargetRef"]["kind"] == "LeaderWorkerSet"
    assert scaler["metrics"][0]["external"]["target"]["averageValue"] == "4"


def test_pools_share_values_and_override_them():
    objects = render_chart(EVERYTHING)
    files = {
        role: objects["ConfigMap", f"demo-{role}"]["data"]["pdserve.yaml"] for role in ("prefill", "decode")
    }
    assert "max-total-tokens: 2000000\n" in files["prefill"]
    assert {"max-total-tokens": 4096, "page-size": 32}.items() <= yaml.safe_load(files["decode"]).items()
    prefill, decode = (pod_of(objects, role)["containers"][0] for role in files)
    assert prefill["resources"]["limits"] == {"nvidia.com/gpu": 2, "rdma/shared": 1}
    assert decode["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert decode["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert pod_of(objects, "decode")["terminationGracePeriodSeconds"] > 300
    assert [objects["Deployment", f"demo-{role}"]["spec"].get("replicas") for role in files] == [3, None]
    assert [name for kind, name in objects if kind == "HorizontalPodAutoscaler"] == ["demo-decode"]


def test_a_worker_with_a_gpu_must_use_it():
    def devices(values):
        objects = render_chart(values)
        maps = (objects["ConfigMap", f"demo-{role}"] for role in ("router", "prefill", "decode"))
        return [yaml.safe_load(each["data"]["pdserve.yaml"]).get("device") for each in maps]

    assert devices({}) == [None, "cuda", "cuda"]
    assert devices({"decode": {"gpu": {"count": 0}}}) == [None, "cuda", None]
    assert devices({"prefill": {"settings": {"device": "cpu"}}}) == [None, "cpu", "cuda"]


def test_another_checkpoint_is_another_version_in_both_pools():
    def version(values):
        objects = render_chart(values)
        maps = (objects["ConfigMap", f"demo-{role}"] for role in ("prefill", "decode"))
        (only,) = {yaml.safe_load(each["data"]["pdserve.yaml"])["weight-version"] for each in maps}
        return only

    assert len({version(each) for each in ({}, {"model": "other"}, {"settings": {"revision": "b"}})}) == 3
    assert version({"weightVersion": 2}) == "2"


def test_the_routers_read_their_tenants_from_a_secret_that_kubernetes_keeps_current():
    objects = render_chart({"secrets": {"tenantsSecret": "teams"}})
    path = yaml.safe_load(objects["ConfigMap", "demo-router"]["data"]["pdserve.yaml"])["tenants-file"]
    pod = pod_of(objects, "router")
    (volume,) = (each for each in pod["volumes"] if each.get("secret", {}).get("secretName") == "teams")
    (mount,) = (each for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume["name"])
    assert "subPath" not in mount
    assert path == f"{mount['mountPath']}/{volume['secret']['items'][0]['path']}"
    assert "tenants" not in json.dumps([pod_of(objects, "decode"), *render_chart({}).values()])


def test_your_own_etcd_and_secret_replace_the_charts():
    own = {"etcd": {"url": "etcd://a:2379,b:2379"}, "secrets": {"existingSecret": "mine"}}
    objects = render_chart(own | {"podMonitor": {"enabled": True, "labels": {"release": "p"}}})
    assert [name for kind, name in objects if kind == "Secret" or "etcd" in name] == []
    assert "etcd://a:2379,b:2379" in objects["ConfigMap", "demo-decode"]["data"]["pdserve.yaml"]
    assert objects["PodMonitor", "demo-metrics"]["metadata"]["labels"]["release"] == "p"
    container = pod_of(objects, "router")["containers"][0]
    assert container["env"][1]["valueFrom"]["secretKeyRef"]["name"] == "mine"
    assert container["image"] == f"example.test/pdserve:{__version__}"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"model": ""}, "set model"),
        ({"image": {}}, "set image.repository"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"settings": {"api_key": "k"}}, "give it under secrets"),
        ({"prefill": {"settings": {"metrics-port": 1}}}, "the chart sets metrics-port"),
        ({"decode": {"hosts": 2, "gpu": {"count": 8}}}, "make its tp-size times its pp-size 16"),
        ({"decode": {"settings": {"tp-size": 8}}}, "decode has 8 ranks, but a gpu.count of 1"),
        ({"secrets": {"clusterSecret": "short"}}, "clusterSecret"),
    ],
)
def test_bad_values_are_named(values, complaint):
    assert complaint in helm_template(values, fails=True)


@pytest.fixture
def kubernetes(tmp_path):
    """The environment for an API server of our own, on loopback."""
    client, peer, port, token = free_port(), free_port(), free_port(), secrets.token_hex(16)
    (tmp_path / "tokens").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", tmp_path / "key", 2048)
    store = f"http://127.0.0.1:{client}"
    etcd = f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls=http://127.0.0.1:{peer}"
    server = f"""--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port} --cert-dir=. --token-auth-file=tokens --endpoint-reconciler-type=none
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://test
        --service-account-key-file=key --service-account-signing-key-file=key"""
    address = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": address}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    environment = {"KUBECONFIG": str(tmp_path / "config"), "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        for name, flags in (("etcd", etcd), ("kube-apiserver", server)):
            process = subprocess.Popen([tool(name), *flags.split()], cwd=tmp_path, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        ready = [tool("kubectl"), "get", "--raw", "/readyz"]
        wait_for(
            lambda: subprocess.run(ready, env=environment, capture_output=True).returncode == 0,
            START_SECONDS,
            lambda: (tmp_path / "log").read_text()[-3000:],
        )
        yield environment


@pytest.mark.slow
def test_a_real_api_server_takes_it(kubernetes):
    def kubectl(*arguments, **options):
        return run("kubectl", *arguments, env=kubernetes, **options)

    def install(values):
        arguments = ("upgrade", "--install", "demo", CHART, "--values", "-")
        run("helm", *arguments, input=json.dumps(LEAST_VALUES | values), env=kubernetes)
        return kubectl("get", "secret", "demo-secrets", "-o", "jsonpath={.data.cluster-secret}")

    run("helm", "lint", "--strict", CHART, "--set", "model=m,image.repository=r", env=kubernetes)
    check = ("create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-")
    kubectl(*check, input=helm_template(EVERYTHING))
    kubectl("label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted")
    kubectl(*check, input=helm_template({}))
    assert "IPC_LOCK" in kubectl(*check, input=helm_template(EVERYTHING), fails=True)
    assert install({}) == install(EVERYTHING) != ""
    assert len(kubectl("get", "deployments", "-o", "name").split()) == 7
    assert len(kubectl("get", "poddisruptionbudgets", "-o", "name").split()) == 4


class Pod:
    """A Deployment's pod, run and probed as a kubelet would."""

    def __init__(self, network, objects, component, folder, index=0):
        """`index` is its place in a LeaderWorkerSet's group."""
        self._network, self._objects = network, objects
        self._host = f"demo-{component}-{index}" if index else f"demo-{component}"
        self.address = network.addresses[self._host]
        spec = pod_of(objects, component)
        (self._container,) = container, *_ = spec["containers"]
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        paths = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        mounts = {path: folder / f"{self._host}-{name}" for name, path in paths.items() if name != "tmp"}
        for name, path in paths.items():
            if reference := volumes[name].get("configMap"):
                mounts[path].mkdir()
                for file, text in objects["ConfigMap", reference["name"]]["data"].items():
                    (mounts[path] / file).write_text(relocate(text, mounts))
        command = (container.get("command") or image_entrypoint()) + container["args"]
        injected = {"$(LWS_WORKER_INDEX)": index, "$(LWS_LEADER_ADDRESS)": f"demo-{component}"}
        self._command = [relocate(part, mounts | injected) for part in command]
        self.start()

    def start(self):
        variables = {entry["name"]: self._value(entry) for entry in self._container.get("env", [])}
        given = {name: value for name, value in variables.items() if value is not None}
        self.program = self._network.start(self._host, self._command, given)

    def passes(self, probe):
        self._network.check_alive()
        target = self._container[f"{probe}Probe"]["httpGet"]
        (port,) = (
            port["containerPort"] for port in self._container["ports"] if port["name"] == target["port"]
        )
        return answers(f"http://{self.address}:{port}{target['path']}")

    def wait(self, probe):
        wait_for(lambda: self.passes(probe), START_SECONDS, f"the {probe} probe of {self._host}")

    def _value(self, entry):
        if "value" in entry:
            return entry["value"]
        if entry["valueFrom"].get("fieldRef") == {"fieldPath": "status.podIP"}:
            return self.address
        wanted = entry["valueFrom"]["secretKeyRef"]
        data = self._objects["Secret", wanted["name"]]["data"]
        if wanted["optional"] and wanted["key"] not in data:
            return None
        return base64.b64decode(data[wanted["key"]]).decode()


@pytest.mark.slow
def test_its_containers_on_five_hosts_give_transformers_tokens(tiny_model, tiny_reference, tmp_path):
    settings = {"device": "cpu", "page-size": 16, "chunked-prefill-size": 64}
    group = {"prefill": {"hosts": 2, "settings": {"pp-size": 2}}}
    objects = render_chart(
        {"model": tiny_model, "settings": settings, "secrets": {"apiKey": "the key"}} | group
    )
    prompts = [random_prompt("hosts", length) for length in (1, 15, 16, 17, 64, 65, 200)]
    expected = [tiny_reference.greedy(prompt, 12) for prompt in prompts]
    names = [f"demo-{component}" for component in ("etcd", "router", "prefill", "prefill-1", "decode")]
    with Network(tmp_path, names).entered() as network:
        router = Pod(network, objects, "router", tmp_path)
        router.wait("startup")
        assert (router.passes("liveness"), router.passes("readiness")) == (True, False)
        prefill, decode, etcd = (
            Pod(network, objects, name, tmp_path) for name in ("prefill", "decode", "etcd")
        )
        first_stage = Pod(network, objects, "prefill", tmp_path, 1)
        for pod in (etcd, first_stage, prefill, decode, router):
            pod.wait("readiness")
            assert pod.passes("liveness")
        cluster = Cluster(router.address, 30000)
        assert cluster.call("/workers")[0] == 401
        cluster.headers = {"Authorization": "Bearer the key"}

        assert cluster.generate_all(prompts, 12) == expected
        wait_for(lambda: cluster.counter("decode", "tokens_generated") == 11 * len(prompts))
        assert cluster.counter("decode", "prompt_tokens_computed") == 0
        (sender,) = cluster.workers("prefill")
        assert [link["transport"] for link in sender["links"].values()] == ["tcp"]
        assert Metrics.of(Cluster(decode.address, 9400))("worker_kv_bytes_received_total") > 0

        # Deleting a pod in mid-reply moves the request, with its KV.
        stream = cluster.stream(prompts[-1], 1500)
        next(ids for ids in stream if len(ids) > 3)
        decode.program.terminate()
        (reply,) = deque(stream, maxlen=1)
        assert decode.program.popen.wait(60) == 0
        assert (len(reply), reply[:12]) == (1500, expected[-1])
        metrics = Metrics.of(cluster)
        assert (metrics("migrations_total") >= 1, metrics("failovers_total")) == (True, 0)
        assert router.passes("readiness")
        router.program.terminate()
        assert router.program.popen.wait(60) == 0
