"""SGLang's own router, as scripts/install-sglang-router leaves it."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.cluster import Cluster, free_port, wait_for

PYTHON = Path(__file__).parents[3] / ".venv/tools/sglang-router/bin/python"


def gateway_python():
    if not PYTHON.exists():
        pytest.skip("needs sglang-router: run scripts/install-sglang-router")
    return PYTHON


@contextmanager
def gateway(*flags):
    """A client for it, once it answers."""
    client = Cluster()
    command = [gateway_python(), "-m", "sglang_router.launch_router", "--pd-disaggregation", *flags]
    command += ["--host", "127.0.0.1", "--port", client.port]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]

    def is_ready():
        try:
            return client.open("/health" if "--mini-lb" in flags else "/readiness").close() is None
        except OSError:
            return False

    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            wait_for(is_ready, 120, "sglang-router starting")
            yield client
        finally:
            process.kill()
            process.wait()
            log.seek(0)
            print(log.read()[-4000:])
