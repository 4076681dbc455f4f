"""The receiver's check before each copy: is this hand-off still allowed to write these pages?"""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from pdserve.common.system.memory import SCRATCH_PAGE
from pdserve.transfer.plan import Span

PROBE_TICKET = 0  # always open, for page 0 of each region alone


class GateClosed(Exception):
    """The ticket is unknown or revoked, or the bytes lie outside its pages."""


@dataclass
class Permit:
    pages: frozenset[int]
    received_bytes: int = 0  # a transport adds bytes here once they are visible on the device
    open: bool = True
    lock: threading.Lock = field(default_factory=threading.Lock)


class Gate:
    """Once `close` has returned, no copy under that ticket is running and none will start."""

    def __init__(self, page_bytes: Mapping[str, int]) -> None:
        self._page_bytes = dict(page_bytes)
        self._permits = {PROBE_TICKET: Permit(frozenset([SCRATCH_PAGE]))}

    def open(self, ticket: int, pages: Iterable[int]) -> None:
        self._permits[ticket] = Permit(frozenset(pages))

    def close(self, ticket: int) -> int:
        """Revoke a ticket, and return the bytes that arrived under it. Safe to call twice."""
        permit = self._permits.get(ticket)
        if permit is None:
            return 0
        with permit.lock:
            permit.open = False
            self._permits.pop(ticket, None)
            return permit.received_bytes

    def refuse_copies(self, ticket: int) -> bool:
        """Let no further copy start. Returns whether one is still running, which `close` would wait for."""
        permit = self._permits.get(ticket)
        if permit:
            permit.open = False
        return bool(permit and permit.lock.locked())

    def check(self, ticket: int, spans: Iterable[Span]) -> None:
        """Raise unless every target byte lies in the ticket's pages. Call once for each write."""
        pages = self._permit(ticket).pages
        for span in spans:
            size = self._page_bytes.get(span.region)
            if size is None or span.length <= 0:
                raise GateClosed(f"malformed range {span}")
            touched = range(span.target // size, (span.target + span.length - 1) // size + 1)
            if not pages.issuperset(touched):
                raise GateClosed(f"bytes {span.target}+{span.length} are outside the granted pages")

    @contextmanager
    def copying(self, ticket: int) -> Iterator[Permit]:
        """Keep the ticket open for one copy. `close` waits for it, so never wait on a peer inside."""
        permit = self._permit(ticket)
        with permit.lock:
            if not permit.open:
                raise GateClosed("the receiver has given this hand-off up")
            yield permit

    def _permit(self, ticket: int) -> Permit:
        permit = self._permits.get(ticket)
        if permit is None:
            raise GateClosed("the receiver has given this hand-off up")
        return permit
