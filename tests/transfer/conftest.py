import contextlib

import pytest

from tests.transfer.peers import Peer, private_network


@pytest.fixture(scope="module")
def network():
    with private_network():
        yield


@pytest.fixture
def spawn(network):
    with contextlib.ExitStack() as stack:

        def start(*arguments, kind=Peer, **settings):
            peer = kind(*arguments, **settings)
            stack.callback(peer.stop)
            return peer

        yield start
