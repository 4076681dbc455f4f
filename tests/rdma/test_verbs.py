"""The conformance suite and a whole hand-off over real verbs, in a Soft-RoCE guest.

Inside, the tests themselves assert that the device's packet counters rose.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from pdserve.transfer.nixl import BUILDS
from tests.transfer.peers import ROOT

pytestmark = [pytest.mark.rdma, pytest.mark.timeout(1000)]

SYSTEM_VERBS = "/usr/lib/x86_64-linux-gnu/libibverbs.so.1"


@pytest.fixture
def in_guest(tmp_path):
    # NIXL's own copy of libibverbs cannot load the system's Soft-RoCE provider.
    for spec in filter(None, map(find_spec, BUILDS)):
        for bundled in Path(spec.origin).parents[1].glob(f"{spec.name}.libs/libibverbs*"):
            (tmp_path / bundled.name).unlink(missing_ok=True)
            (tmp_path / bundled.name).symlink_to(SYSTEM_VERBS)
    # UCX would take shared memory between two processes on one host.
    settings = [
        f"LD_LIBRARY_PATH={tmp_path}",
        "UCX_TLS=rc_verbs,ud_verbs",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1",
    ]

    def run(*arguments):
        command = [ROOT / "scripts/rdma-guest", "env", *settings, sys.executable, "-m", *arguments]
        ran = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, errors="replace")
        print(ran.stdout)
        assert ran.returncode == 0
        return ran.stdout

    return run


@pytest.mark.parametrize("library", ["mooncake", "nixl"])
def test_over_verbs(in_guest, library):
    files = [f"tests/transfer/test_{name}.py" for name in ("conformance", "handoff")]
    plugins = ["-p", "no:cacheprovider", "-p", "pytest_timeout", "--confcutdir=tests/transfer"]
    log = in_guest("pytest", *files, *plugins, "-k", library, "-m", "not gpu", "-v", "--durations=5")
    assert f"test_a_hand_off_and_then_one_that_is_cancelled[{library}] PASSED" in log
    assert "SKIPPED" not in log
