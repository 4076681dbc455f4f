import pytest

from tests.e2e.faults.rig import Rig
from tests.support.models import Reference, make_model


@pytest.fixture(scope="session")
def wordless(tmp_path_factory):
    """The tiny model with 512 tokens and no tokenizer, which makes each start and each step much cheaper."""
    model = make_model(tmp_path_factory.mktemp("wordless"))
    return model, Reference(model), "--skip-tokenizer-init"


def run(rig, request):
    failures = request.session.testsfailed
    with rig:
        yield rig
    if request.session.testsfailed > failures:
        print(rig.logs)


@pytest.fixture
def rig(wordless, request):
    """A cluster with no process yet."""
    yield from run(Rig(*wordless), request)


@pytest.fixture
def text_rig(tiny_model, tiny_reference, request):
    yield from run(Rig(tiny_model, tiny_reference), request)
