"""SGLang's launch flags, and the rules for rooms and hosts."""

import json

import pytest
import typer

from pdserve.api.sglang_bootstrap import RoomJob, Rooms
from pdserve.cli.launch.front import _behind_front
from pdserve.cli.main import build_app
from pdserve.common.config.worker import WorkerConfig
from pdserve.common.errors import UsageError
from pdserve.common.net.address import HostList
from pdserve.common.net.secret import AccessConfig
from pdserve.common.request import Job, Sampling


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (
            "worker --dist-init-addr a:5000 --nnodes 2 --node-rank 0 --tp-size 16 --dp-size 8 "
            "--enable-dp-attention --deepep-mode normal --mem-fraction-static 0.8",
            ["--deepep-mode"],
        ),
        ("router --pd-disaggregation --service-discovery", ["--service-discovery"]),
    ],
)
def test_what_is_lacking_is_named(line, named):
    with pytest.raises(UsageError, match="pdserve lacks") as caught:
        typer.main.get_command(build_app()).main(line.split(), "pdserve", standalone_mode=False)
    assert all(f"{flag} (" in str(caught.value) for flag in named)
    assert str(caught.value).count("(") == len(named)


def test_the_defaults_of_a_worker_with_no_registry():
    prefill, decode = (_behind_front(WorkerConfig(mode), AccessConfig()) for mode in ("prefill", "decode"))
    assert (prefill.port, prefill.disaggregation_bootstrap_port) == (30000, 8998)
    assert decode.disaggregation_bootstrap_port is None
    assert _behind_front(WorkerConfig(host="0.0.0.0"), AccessConfig()).host == "127.0.0.1"


def test_host_lists():
    hosts = HostList("10.1.0.0/16, Prefill-0.svc,[fd00::1]", "--flag")
    assert all(host in hosts for host in ("10.1.2.3", "prefill-0.svc", "[fd00::1]"))
    assert not any(
        host in hosts for host in ("10.2.0.1", "127.0.0.1", "prefill-0.svc.other", "10.1.2.3:1", "")
    )
    with pytest.raises(UsageError, match="--flag"):
        HostList("10.0.0.0/33", "--flag")


def place(prompts, n, **fields):
    rooms, job = Rooms.of(json.dumps(fields).encode(), "decode"), Job("id", [1], Sampling(1))
    return [rooms.place(job, prompt, prompts, sample) for prompt in range(prompts) for sample in range(n)]


@pytest.mark.parametrize("room", [7, [7], [7, 8], [7, 8, 9], [7, 8, 9, 10, 11, 12]])
def test_each_sample_has_a_key_of_its_own(room):
    jobs = place(3, 2, bootstrap_room=room, bootstrap_host="a", bootstrap_port=None)
    assert len({job.key for job in jobs}) == 6 and {job.port for job in jobs} == {8998}


def test_the_warm_up_marker_is_no_address():
    assert not isinstance(place(1, 1, bootstrap_room=1, bootstrap_host="2.2.2.2")[0], RoomJob)
