"""A forked process must look to a test as a new interpreter would."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.launcher import ROOT, Popen
from tests.support.models import Reference, make_model
from tests.transfer.peers import private_network


def report(start, *arguments, **variables):
    command = [sys.executable, "-m", "tests.support.report", *arguments]
    with start(command, stdout=subprocess.PIPE, cwd=ROOT, env=os.environ | variables) as process:
        seen = json.load(process.stdout)
    assert (seen.pop("pid"), process.returncode) == (process.pid, 3)
    return seen


@pytest.fixture(autouse=True)
def allow_forks(monkeypatch):
    monkeypatch.delenv("TESTS_START_COLD", raising=False)


def test_a_fork_has_what_a_new_interpreter_has():
    report(Popen)  # the server starts before the changes below
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with private_network():
            forked, cold = (report(start, "a b", GREETING="hello") for start in (Popen, subprocess.Popen))
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert (forked.pop("has_torch"), cold.pop("has_torch")) == (True, False)
    assert forked == cold


@pytest.mark.parametrize("name", ["HF_HUB_DISABLE_IMPLICIT_TOKEN", "TESTS_START_COLD"])
def test_a_variable_that_a_fork_would_miss_starts_a_new_interpreter(name):
    assert not report(Popen, **{name: "yes"})["has_torch"]


def test_making_a_model_does_not_end_the_forking(tmp_path):
    """Libraries set variables when they are imported. Every later test would be slow, and none would fail."""
    report(Popen)
    Reference(make_model(tmp_path)).greedy([5, 6], 2)
    assert report(Popen)["has_torch"]


def test_a_worker_forks_children_of_its_own_without_its_patches():
    seen = report(Popen, "worker")
    assert seen["is_patched"] and not seen["child"]["is_patched"]
    assert seen["child"]["parent"] == seen["own_pid"]
    assert seen["child"]["has_torch"] or os.path.exists("/dev/nvidiactl")
