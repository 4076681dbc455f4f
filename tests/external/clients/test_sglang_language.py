"""SGLang's front-end language, on its `RuntimeEndpoint`, against the router of a split cluster."""

import json
import re
from pathlib import Path

import pytest

from tests.external.clients.tools import SGLANG
from tests.support.cluster import Cluster
from tests.support.models import SMOL

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]


def test_gen_select_fork_and_regex(tmp_path):
    with Cluster.up(SMOL, "--max-total-tokens", 4096) as cluster:
        SGLANG.run("python", Path(__file__).with_name("sglang_program.py"), cluster.url, cwd=tmp_path)
        cluster.wait_clean()
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["gen"] == results["streamed"] == " Paris"
    assert results["batch"] == results["fork"] == [" Paris", " Tokyo"]
    assert results["select"] == [" Paris", " Rome"]
    assert re.fullmatch(r"(\d{1,3}\.){3}\d{1,3}/[-+]?\d+/(True|False)", "/".join(results["regex"]))
    assert results["chat"] and {len(top) for top in results["logprobs"]} == {2}
    assert results["decode_workers"] == 1
