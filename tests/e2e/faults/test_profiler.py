"""/start_profile and /stop_profile, with real workers."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support.cluster import wait_for
from tests.support.models import random_prompt

PROMPT = random_prompt("profiler", 50)
PER_STEP = 9  # linear layers: four in each of two layers, and the LM head


def projections(path):
    """The times at which a linear layer ran."""
    with gzip.open(path) as file:
        return [
            event["ts"] for event in json.load(file)["traceEvents"] if event.get("name") == "aten::linear"
        ]


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({}, 409, "--torch-profiler-dir"),
        ({"with_stack": True}, 400, "with_stack"),
        ({"activities": ["MEM"]}, 400, "activities"),
        ({"profile_prefix": "../up"}, 400, "profile_prefix"),
        ({"output_dir": "x" * 20_000}, 413, "limit"),
    ],
)
def test_what_cannot_be_recorded_is_refused_by_name(split, body, status, named):
    got, reply = split.call("/start_profile", body)
    assert got == status and named in reply["error"]["message"]


@pytest.mark.slow
def test_every_step_is_recorded_under_the_operators_folder_and_no_worker_is_given_up(rig, tmp_path):
    folder = tmp_path / "traces"
    flags = ("--torch-profiler-dir", folder, "--watchdog-timeout", 3)
    prefill, decode = rig.start("prefill", "decode", flags=flags, router_flags=("--admin-api-key", "admin"))
    assert [rig.call(path, {})[0] for path in ("/start_profile", "/stop_profile")] == [401, 401]
    rig.headers["Authorization"] = "Bearer admin"
    assert "not recording" in rig.call("/stop_profile", {})[1]["error"]["message"]
    (folder / "link").symlink_to(tmp_path)
    for outside in ("..", str(tmp_path / "elsewhere"), "link"):
        status, reply = rig.call("/start_profile", {"output_dir": outside})
        assert status == 409 and "output_dir" in reply["error"]["message"]
    assert list(tmp_path.iterdir()) == [folder]

    decode.pace(0.03)
    stream = rig.begin(PROMPT, 30)  # the first start is the slow one, and comes while steps run
    stream.reach(2)
    status, started = rig.call("/start_profile", {"output_dir": "first", "profile_prefix": "load"})
    assert status == 200, started
    assert "already recording" in rig.call("/start_profile", {})[1]["error"]["message"]
    stream.finish()
    assert rig.call("/stop_profile", {}) == (200, started)
    assert sorted(map(Path, started["traces"].values())) == sorted((folder / "first").iterdir())

    assert rig.call("/start_profile", {"record_shapes": True})[0] == 200
    rig.generate(PROMPT, 31)  # long enough for several segments
    traces = rig.call("/stop_profile", {})[1]["traces"]
    times = projections(traces[rig.about(decode)["id"]])
    assert len(set(times)) == len(times) == 30 * PER_STEP
    assert projections(traces[rig.about(prefill)["id"]])

    path = Path(rig.call("/start_profile", {"num_steps": 3})[1]["traces"][rig.about(decode)["id"]])
    rig.generate(PROMPT, 31)
    wait_for(path.exists)
    assert 3 <= len(projections(path)) // PER_STEP < 30
    assert rig.call("/stop_profile", {})[0] == 200
    assert "unresponsive" not in rig.logs and "leaves" not in rig.logs
