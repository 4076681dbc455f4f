import json

import pytest
import torch

from pdserve.bench.micro.kernels import attention as bench
from pdserve.bench.micro.kernels.recurrent import RecurrentBench
from pdserve.cli.bench.kernels import bench_kernels
from pdserve.common.errors import UsageError


def test_a_machine_with_no_gpu_is_told_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match="no GPU"):
        bench_kernels()


@pytest.mark.gpu
def test_each_contender_is_checked_timed_and_printed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "STEPS", [bench.StepSize(4, 1, 999), bench.StepSize(1, 1024, 1024)])
    bench_kernels("0.6b", flashinfer="off", json_file=tmp_path / "kernels.json")
    report = json.loads((tmp_path / "kernels.json").read_text())
    assert report["skipped"] == {}
    assert [row["kernel"] for row in report["rows"]] == [
        "pdserve",
        "cuDNN",
        "pdserve",
        "gather + cuDNN",
        "cuDNN",
    ]
    assert all(0 < row["error"] < 0.01 and row["rate"] > 0 for row in report["rows"])
    assert "1 x 1,024 after 1,024" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_recurrent_layer_is_timed_with_each_tile(monkeypatch, tmp_path, capsys):
    steps = [bench.StepSize(4, 1, 9), bench.StepSize(2, 4, 9), bench.StepSize(2, 200, 0)]
    monkeypatch.setattr(RecurrentBench, "steps", steps)
    bench_kernels("9b-hybrid", json_file=tmp_path / "kernels.json")
    rows = json.loads((tmp_path / "kernels.json").read_text())["rows"]
    assert [row["kind"] for row in rows if row["kernel"] == "pdserve"] == ["decode", "round", "scan"]
    assert all(row["error"] < 0.02 and row["rate"] > 0 for row in rows)
    assert "block=32" in capsys.readouterr().out
