import pytest

from tests.api.scripted import byte_level_tokenizer, make_card, serve


@pytest.fixture(scope="session")
def small_tokenizer():
    return byte_level_tokenizer()


@pytest.fixture(scope="module")
def scripted_server(small_tokenizer):
    with serve(small_tokenizer, None) as served:
        yield served, make_card(small_tokenizer)


@pytest.fixture
def api(scripted_server):
    served, card = scripted_server
    served.backend.reset()
    served.backend.card = card
    return served


def pytest_collection_modifyitems(items):
    # The official client warns of every call of /v1/completions.
    for item in items:
        if item.path.parent.name == "api":
            item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))
