"""The stored responses themselves, in the memory of one process."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from pdserve.api.protocols.responses.config import ResponseStoreConfig

# What Python needs beside the bytes themselves, rounded up.
ENTRY_BYTES, ITEM_BYTES, POINTER_BYTES = 512, 192, 8


@dataclass(frozen=True, slots=True)
class _StoredResponse:
    expires: float
    body: bytes
    items: list[bytes]  # its complete conversation: earlier turns, then its input, then its output
    inputs: int  # how many of them come before its output


def _entry_size(body: bytes, items: list[bytes]) -> int:
    return ENTRY_BYTES + len(body) + POINTER_BYTES * len(items)


class StoredResponses:
    """Thread-safe. The oldest response is evicted first.

    Each response lists its complete conversation, so it can be continued after earlier turns are evicted.
    Equal items are stored once, so a conversation's text is not repeated for each of its turns.
    """

    def __init__(self, config: ResponseStoreConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._clock = clock
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, _StoredResponse] = OrderedDict()
        self._items: dict[bytes, bytes] = {}  # from an item to the one copy of it
        self._uses: Counter[bytes] = Counter()
        self.size = 0

    def put(self, key: str, body: bytes, items: list[bytes], inputs: int) -> bool:
        """False if it is larger than the store. Nothing is evicted for it then."""
        config, size = self._config, _entry_size(body, items)
        if size + sum(ITEM_BYTES + len(item) for item in set(items)) > config.response_store_bytes:
            return False
        with self._lock:
            shared = [self._share(item) for item in items]
            self._entries[key] = _StoredResponse(
                self._clock() + config.response_store_ttl, body, shared, inputs
            )
            self.size += size
            while self.size > config.response_store_bytes or len(self._entries) > config.response_store_count:
                self._remove(next(iter(self._entries)))
        return True

    def body(self, key: str) -> bytes | None:
        entry = self._find(key)
        return entry.body if entry else None

    def conversation(self, key: str, with_output: bool) -> list[bytes] | None:
        entry = self._find(key)
        return entry.items[: None if with_output else entry.inputs] if entry else None

    def items(self, places: list[tuple[str, int]], most_bytes: int) -> list[bytes | None]:
        """The item at each key and position. The list ends with the first that passes `most_bytes`."""
        found = []
        for key, position in places:
            entry = self._find(key)
            item = entry.items[position] if entry and position < len(entry.items) else None
            found.append(item)
            if (most_bytes := most_bytes - len(item or b"")) < 0:
                break
        return found

    def delete(self, key: str) -> bool:
        self.expire()
        with self._lock:
            if existed := key in self._entries:
                self._remove(key)
        return existed

    def expire(self) -> None:
        with self._lock:
            now = self._clock()
            while self._entries and self._entries[oldest := next(iter(self._entries))].expires <= now:
                self._remove(oldest)

    def _find(self, key: str) -> _StoredResponse | None:
        self.expire()
        return self._entries.get(key)

    def _share(self, item: bytes) -> bytes:
        if item not in self._items:
            self._items[item] = item
            self.size += ITEM_BYTES + len(item)
        item = self._items[item]
        self._uses[item] += 1
        return item

    def _remove(self, key: str) -> None:
        entry = self._entries.pop(key)
        self.size -= _entry_size(entry.body, entry.items)
        for item in entry.items:
            self._uses[item] -= 1
            if not self._uses[item]:
                del self._uses[item], self._items[item]
                self.size -= ITEM_BYTES + len(item)
