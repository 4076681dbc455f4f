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
    served.backend.served = card
    return served
