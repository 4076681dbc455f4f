import pytest

from tests.support.cluster import Cluster

KEY = "key-for-the-tests"


@pytest.fixture(scope="package")
def watched(tiny_model):
    """A split cluster with an API key, SLOs and JSON logs."""
    with Cluster() as cluster:
        cluster.headers, cluster.key = {"Authorization": f"Bearer {KEY}"}, KEY
        cluster.run(
            *("up", tiny_model, "--port", cluster.port, "--device", "cpu", "--page-size", 16),
            *("--api-key", KEY, "--log-format", "json", "--metrics-port", 0),
            *("--slo-ttft-ms", 60000, "--slo-tpot-ms", 30000, "--served-model-name", "<b>tiny</b>[red]"),
        )
        cluster.wait_ready(2)
        yield cluster
