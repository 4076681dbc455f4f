"""Real workers whose link lies, or is cut while both still reach their router."""

import re
import subprocess
import sys
import time

import pytest

from tests.e2e.faults.rig import USUAL
from tests.external.deploy.hosts import Network
from tests.support.cluster import Cluster, wait_for
from tests.support.models import random_prompt
from tests.transfer.peers import EACH_TRANSPORT, ROOT, private_network

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param("auto"),
        *(pytest.param(*each.values, marks=[*each.marks, slow]) for each in EACH_TRANSPORT),
    ],
)
def test_a_sender_whose_writes_move_nothing_is_never_linked(wordless, transport):
    model, reference, bare = wordless
    flags = (*USUAL, bare, "--disaggregation-transfer-backend", transport)
    with private_network(), Cluster() as cluster:
        cluster.add_router()
        cluster.add_worker(model, "decode", *flags, "--tp-size", 2)
        broken = cluster.add_worker(model, "prefill", *flags, module="tests.transfer.no_copy")
        wait_for(lambda: "did not arrive" in str(cluster.call("/health")), 120, lambda: cluster.logs)
        assert cluster.call("/health")[0] == 503
        (link,) = cluster.workers("prefill")[0]["links"].values()
        assert "transport" not in link and "did not arrive" in link["problem"]
        assert link["problem"] in broken.log
        if transport == "auto":
            return
        broken.stop()
        cluster.add_worker(model, "prefill", *flags)
        cluster.wait_ready(workers=2)
        prompt = random_prompt("sound", 40)
        assert cluster.generate(prompt, 4) == reference.greedy(prompt, 4)
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))


def isolate_workers(state):
    """Isolated ports of a bridge silently lose what they send each other, and still reach the router."""
    for port in ("v0", "v1"):
        subprocess.run(["bridge", "link", "set", "dev", port, "isolated", state], check=True)


@slow
def test_a_cut_link_keeps_its_hand_offs_and_is_used_again_once_healed(wordless, tmp_path):
    model, reference, bare = wordless
    secret = {"PDSERVE_CLUSTER_SECRET": "the secret of this test's cluster"}
    with (
        Network(tmp_path, ["prefill", "decode"]).entered() as network,
        Cluster("10.77.0.1", 30000) as cluster,
    ):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)  # for us to reach the router
        cluster.add_router(env=secret)
        for role, address in network.addresses.items():
            flags = ("--model-path", model, "--disaggregation-mode", role, "--registry", cluster.url)
            command = [sys.executable, "-m", "pdserve", "worker", *flags, "--host", address, *USUAL, bare]
            network.start(
                role, list(map(str, command)), secret | {"PYTHONPATH": ROOT, "PDSERVE_DEVICE": "cpu"}
            )
        cluster.wait_ready(workers=2)
        prefill, prompt = network.programs[0], random_prompt("cut", 100)
        expected = reference.greedy(prompt, 8)

        isolate_workers("on")
        cut_at = time.monotonic()
        assert cluster.generate(prompt, 8) == expected
        print(f"kept {time.monotonic() - cut_at:.1f} s after the cut")
        assert re.search("stays here: the link from .* is down", prefill.log)
        assert "no room" not in prefill.log

        time.sleep(max(0, cut_at + 29 - time.monotonic()))  # by now TCP alone would wait over 20 s to retry
        isolate_workers("off")
        healed_at = time.monotonic()
        wait_for(lambda: prefill.log.count("KV goes to") == 2, 10, "the link being proved again")
        print(f"proved {time.monotonic() - healed_at:.1f} s after healing")
        cluster.wait_ready(workers=2)
        assert cluster.generate(prompt, 8) == expected
        wait_for(lambda: cluster.counter("decode", "kv_bytes_received"))
