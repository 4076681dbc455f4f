"""Whole hand-offs, grant to commit, between two processes. The test is their router, post and clock."""

import msgspec
import pytest

from pdserve.common.messages import Cancel, Export, Import, Ping, Submit
from pdserve.common.peers import WorkerRef
from pdserve.common.request import Sampling
from tests.transfer.core_process import PAGE_SIZE, kv_of, next_token
from tests.transfer.peers import EACH_TRANSPORT, Peer, crossing_the_device, until

PAGE_BYTES = 16384
PROMPT_LENGTH = 138  # three chunks, and a partial last page
PROMPT_PAGES = -(-PROMPT_LENGTH // PAGE_SIZE)


def reference(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(
            next_token(kv_of(token, at, PAGE_BYTES // PAGE_SIZE) for at, token in enumerate(tokens))
        )
    return tokens[len(prompt) :]


class Worker(Peer):
    program = "tests.transfer.core_process"

    def __init__(self, transport):
        super().__init__(transport, page_bytes=PAGE_BYTES)
        self.inbox, self.tokens, self.events, self.status = [], [], [], None
        self.now = 0.0

    def post(self, message):
        self.inbox.append(msgspec.msgpack.encode(message).hex())

    def turn(self, other, seconds=0):
        self.now += seconds
        self.post(Ping())
        letters, outputs, self.status = self.ask("turn", self.now, self.inbox)
        self.inbox = []
        other.inbox += letters
        self.tokens += [token for tokens, _ in outputs for token in tokens]
        self.events += [event for _, event in outputs if event]

    def held(self):
        return self.status["pages"]["used"], self.status["pages"]["quarantined"]


def run(prefill, decode, condition, seconds=0):
    def turn():
        prefill.turn(decode)
        decode.turn(prefill, seconds)
        return condition()

    until(turn)


def submit(prefill, decode, name, prompt):
    for worker, handoff in (prefill, Export(name, WorkerRef(decode.id, decode.id))), (decode, Import(name)):
        worker.tokens, worker.events = [], []
        worker.post(Submit(name, 1, prompt, len(prompt), Sampling(max_tokens=6), handoff))


@pytest.mark.parametrize("transport", EACH_TRANSPORT)
def test_a_hand_off_and_then_one_that_is_cancelled(spawn, transport):
    prefill, decode = spawn(transport, kind=Worker), spawn(transport, kind=Worker)
    assert prefill.endpoint and decode.endpoint  # both have started
    prompt = list(range(1000, 1000 + PROMPT_LENGTH))
    submit(prefill, decode, "whole", prompt)
    with crossing_the_device(PROMPT_PAGES * PAGE_BYTES):
        run(prefill, decode, lambda: decode.events)
    assert (prefill.events, decode.events) == (["handed_off"], ["length"])
    assert decode.tokens == reference(prompt, 6)
    assert decode.status["counters"]["prompt_tokens_computed"] == 0
    assert decode.status["counters"]["kv_bytes_received"] == PROMPT_PAGES * PAGE_BYTES
    assert prefill.held() == decode.held() == (0, 0)

    # The grant is on its way when the client leaves; the sender hears of that only after writing.
    submit(prefill, decode, "cancelled", prompt[::-1])
    run(prefill, decode, lambda: decode.held() == (PROMPT_PAGES, 0))
    grant, prefill.inbox = prefill.inbox, []
    decode.post(Cancel("cancelled", 1))
    decode.turn(prefill)
    revoke, prefill.inbox = prefill.inbox, grant
    prefill.turn(decode)
    decode.turn(prefill, seconds=1000)
    assert decode.held() == (0, PROMPT_PAGES if decode.one_sided else 0)
    prefill.inbox += revoke
    run(prefill, decode, lambda: prefill.held() == decode.held() == (0, 0) and "length" in prefill.events, 1)
    assert prefill.tokens == reference(prompt[::-1], 6)
    assert decode.tokens == []
