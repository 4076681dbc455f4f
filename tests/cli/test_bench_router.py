"""`pdserve bench router`, briefly."""

import json

import pytest

from tests.external.sglang.gateway import gateway_python
from tests.support.cluster import Process


@pytest.mark.slow
@pytest.mark.parametrize("with_peer", [False, True])
def test_it_counts_no_more_than_the_workers_emit(tiny_model, tmp_path, with_peer):
    peer = ("--sglang-python", gateway_python()) if with_peer else ()
    flags = ("--clients", 32, "--seconds", 1, "--rounds", 1, "--tokenizer", tiny_model, *peer)
    process = Process("bench", "router", *flags, "--json", tmp_path / "out.json")
    assert process.popen.wait(240) == 0, process.log
    rounds = json.loads((tmp_path / "out.json").read_text())["rounds"]
    assert [each["router"] for each in rounds] == ["pdserve", "sglang-router 0.3.2"][: 1 + with_peer]
    for each in rounds:
        assert 0 < each["tokens"] <= 32 * 100 * (each["seconds"] + 1)
        assert f"{each['tokens'] / (each['user_cpu_s'] + each['system_cpu_s']):,.0f}" in process.log
