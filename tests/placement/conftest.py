from tests.faults.conftest import rig, wordless  # noqa: F401
