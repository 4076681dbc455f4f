from tests.bench.conftest import pdserve  # noqa: F401
