"""The store's bounds, and the translation of Lark grammars."""

import asyncio
import re
import socket

import pytest

from pdserve.api.protocols.responses import store
from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.api.protocols.responses.lark_regex import lark_to_regex
from pdserve.api.protocols.responses.memory import StoredResponses
from pdserve.common.errors import Refused


@pytest.mark.parametrize(
    "limit", [{"response_store_bytes": 25_000}, {"response_store_count": 2}, {"response_store_ttl": 2.5}]
)
def test_each_bound_evicts_the_oldest(limit):
    now = 0
    stored = StoredResponses(ResponseStoreConfig(**limit), lambda: now)
    for key in "abcd":
        assert stored.put(key, b"body", [key.encode() * 10_000], 1)
        now += 1
    assert [key for key in "abcd" if stored.body(key)] == ["c", "d"]
    assert stored.delete("c") and stored.delete("d") and stored.size == 0


def test_a_conversation_is_stored_once_and_outlives_its_first_turns():
    stored, items = StoredResponses(ResponseStoreConfig(response_store_count=10)), []
    for turn in range(50):
        items = [*(bytes(bytearray(item)) for item in items), bytes([turn]) * 10_000]
        stored.put(str(turn), b"body", items, turn)
    assert stored.size < 1.1 * 50 * 10_000 and stored.body("0") is None
    assert (stored.conversation("49", True), stored.conversation("49", False)) == (items, items[:-1])


def test_a_first_process_that_is_frozen_or_gone_gives_503_and_late_answers_are_not_mixed_up(monkeypatch):
    monkeypatch.setattr(store, "CALL_SECONDS", 0.05)
    first, ours = socket.socketpair()
    other = store.ResponseStore(ResponseStoreConfig(), ours.detach())

    async def ask():
        with first:
            with pytest.raises(Refused, match="does not answer"):
                await other.call("body", "a")
            monkeypatch.setattr(store, "CALL_SECONDS", 60)
            first.sendall(b"\0\0\0\1\1" + b"\0\0\0\1\2")  # two framed answers: 1, then 2
            assert await other.call("body", "b") == 2
        with pytest.raises(Refused, match="does not answer"):
            await other.call("body", "c")

    asyncio.run(ask())


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('start: "a"~2..3 ["b"] // note\n\n  | "c"i -> other', ["aa", "aaab", "C"], ["a", "aabb", "aac"]),
        ('?start: X{2} "."\nX.2: "a".."c" | /\\d/', ["a1."], ["a1x", "d1."]),
        ('start: INT ("+" INT)*\n%import common.INT\n%ignore " "', ["1 + 22", "1+2"], ["1 2", "+1"]),
    ],
)
def test_lark_as_a_regular_expression(grammar, good, bad):
    assert [text for text in good + bad if re.fullmatch(lark_to_regex(grammar), text)] == good


DOUBLING = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"'


@pytest.mark.parametrize("grammar", ["", "start: (", 'start: "a', "start: a", "?", "start: *", DOUBLING])
def test_what_cannot_be_translated_is_an_error(grammar):
    with pytest.raises(ValueError):
        lark_to_regex(grammar)
