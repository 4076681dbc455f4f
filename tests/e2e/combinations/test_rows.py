"""Every pair of features that can start, on real processes. docs/compatibility.md has the commands."""

import os

import pytest

from pdserve.transfer.catalog import is_installed
from tests.e2e.combinations.checkpoints import Checkpoints
from tests.e2e.combinations.features import (
    FEATURE_OF,
    ROUNDING,
    complete,
    name_of,
    passed,
    record,
    row_of,
    sample,
)
from tests.e2e.combinations.judging import judge
from tests.e2e.combinations.scenario import Scenario
from tests.transfer.peers import private_network

DEVICE = os.environ.get("COMBINATIONS_DEVICE", "cpu")
IS_RECORDING = bool(os.environ.get("COMBINATIONS_RECORD")) and DEVICE == "cpu"
ASKED = [row_of(each.split(", ")) for each in os.environ.get("COMBINATIONS_ROWS", "").split("; ") if each]
ROWS = ASKED or complete(passed())
SAMPLES = {
    # With fp8 weights, the error on two ranks depends on where the faults fall in a reply.
    "cpu": sample([row for row in passed() if row["weights"] not in ROUNDING], 5),
    "cuda": sample(passed(), 9),
}
SAMPLE = ASKED or SAMPLES[DEVICE]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("combinations"))


def case(row):
    name = name_of(row).replace(", ", "-").replace(" ", "_")
    return pytest.param(row, id=name, marks=pytest.mark.slow if row in SAMPLE else pytest.mark.soak)


def test_the_sample_for_a_gpu_has_every_value():
    assert {value for row in SAMPLES["cuda"] for value in row.values()} == set(FEATURE_OF)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("row", [case(row) for row in ROWS])
def test_a_row_is_right_through_a_hand_off_a_cache_hit_a_drain_and_a_failover(row, checkpoints, tmp_path):
    for library in (row["transport"], *["mooncake"] * (row["tier"] == "Mooncake Store")):
        if not is_installed(library):
            pytest.skip(f"needs {library}: scripts/install-transports")
    if IS_RECORDING:
        record(row, has_passed=False)
    with private_network(), Scenario(row, checkpoints, DEVICE, tmp_path) as scenario:
        scenario.run()
        judge(scenario, checkpoints, DEVICE)
    if IS_RECORDING:
        record(row, has_passed=True)
