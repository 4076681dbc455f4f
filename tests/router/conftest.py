from tests.e2e.faults.conftest import rig, wordless  # noqa: F401
