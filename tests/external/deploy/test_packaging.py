"""The package as users install it, away from the checkout."""

import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.external.deploy.tools import ROOT, dockerfile, run
from tests.support.cluster import START_SECONDS, Cluster, wait_for

HEAVY = {"aiohttp", "fastapi", "huggingface_hub", "matplotlib", "numpy", "prometheus_client", "torch", "zmq"}
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pdserve", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert imported & HEAVY == set()


def build_wheel(folder):
    """From only the files that the Dockerfile copies, which .dockerignore must let through."""
    allowed = (ROOT / ".dockerignore").read_text().split()
    (source := folder / "source").mkdir()
    for name in (name for line in dockerfile("COPY") for name in line.split()[:-1]):
        assert f"!{name}" in allowed
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    files = (path for path in source.glob("pdserve/**/*.*") if "__pycache__" not in path.parts)
    assert {str(path.relative_to(source)) for path in files} - packed == set()
    assert any(name.endswith("/LICENSE") for name in packed)
    return wheel


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


def fresh_environment(folder):
    """Empty but for torch, which is linked in to spare gigabytes. pip must find all the rest."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/python*/site-packages")
    torch = distribution("torch")
    for top in {file.parts[0] for file in torch.files} - {".."}:
        (site / top).symlink_to(torch.locate_file(top))
    return folder / "bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The first install finds every dependency. The second replaces only pdserve."""
    folder = tmp_path_factory.mktemp("environment")
    yield fresh_environment(folder)
    shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("make_source", [build_wheel, git_url])
def test_a_fresh_install_serves_and_benchmarks(make_source, programs, tiny_model, tmp_path):
    run(*PIP, "--python", programs / "python", "uninstall", "--yes", "pdserve")
    run(*PIP, "--python", programs / "python", "install", "--no-compile", make_source(tmp_path))
    away = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    location = run(programs / "python", "-c", "import pdserve; print(pdserve.__file__)", **away)
    assert Path(location.strip()).is_relative_to(programs.parent)
    cluster = Cluster()
    command = [programs / "pdserve", "up", tiny_model, "--device", "cpu", "--port", str(cluster.port)]
    with subprocess.Popen(command, **away) as up:
        try:
            wait_for(lambda: up.poll() is not None or cluster.call("/health")[0] == 200, START_SECONDS)
            assert up.poll() is None, "pdserve up has exited"
            load = ("--num-requests", 4, "--input-len", 40, "--output-len", 4)
            run(
                programs / "pdserve",
                "bench",
                "serve",
                "--url",
                cluster.url,
                *load,
                "--json",
                "r.json",
                **away,
            )
            with cluster.open("/dashboard") as page:
                assert b"Try a prompt" in page.read()
        finally:
            up.send_signal(signal.SIGINT)
    summary = json.loads((tmp_path / "r.json").read_text())["summary"]
    assert (summary["completed"], summary["failed"]) == (4, 0)
