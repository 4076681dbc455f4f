"""The prefix cache: which of a sequence's pages already exist, and which it offers to others."""

from collections.abc import Callable

from pdserve.cache.host_tier import HostTier
from pdserve.cache.pool import PagePool
from pdserve.common.hashing import extend_page_hashes, hash_tokens
from pdserve.common.messages import CacheNews
from pdserve.engine.scheduling.sequence import Sequence


class PrefixCache:
    def __init__(self, pool: PagePool, page_size: int, seed: bytes, enabled: bool, share_tails: bool) -> None:
        self.host: HostTier | None = None
        self._pool = pool
        self._page_size = page_size
        self._seed = seed
        self._enabled = enabled
        self._share_tails = share_tails

    def match(self, seq: Sequence) -> list[int]:
        """The full pages that `seq` may start from."""
        if not self._enabled:
            return []
        extend_page_hashes(seq.hashes, self._seed, seq.tokens, self._page_size)
        return self._pool.lookup(seq.hashes[: self._reusable(seq) // self._page_size])

    def load(self, seq: Sequence, done: Callable[[], None]) -> int:
        """Start to fetch what the host has of the pages after the matched ones. Returns how many come."""
        if not self.host or seq.import_length:
            return 0
        keys = seq.hashes[seq.published : self._reusable(seq) // self._page_size]
        if count := self.host.match(keys):
            self.host.load(keys[:count], seq.pages[seq.published :][:count], done)
        return count

    def release(self, seq: Sequence) -> None:
        if self.host:
            self.host.touch(seq.hashes)

    def news(self, since: int) -> CacheNews | None:
        return self._pool.journal.news(since, [self._pool.keys, self.host.held if self.host else ()])

    def flush(self) -> None:
        self._pool.flush()
        if self.host:
            self.host.flush()

    def match_tail(self, seq: Sequence, matched: int) -> list[int]:
        """A sibling's page, if there is one, that holds the rest of the prompt but for its last token."""
        key = self._tail_key(seq) if self._lacks_only_tail(seq, matched) else None
        return self._pool.lookup([key]) if key else []

    def is_coming(self, seq: Sequence, matched: int, prefilling: list[Sequence]) -> bool:
        """Whether another sequence is computing the next page that `seq` needs, so waiting saves the work."""
        if not self._enabled or seq.import_length:
            return False
        if matched < self._reusable(seq) // self._page_size:
            wanted = seq.hashes[matched : matched + 1]
            return any(
                o.published <= matched and o.hashes[matched : matched + 1] == wanted for o in prefilling
            )
        if not self._lacks_only_tail(seq, matched) or self.match_tail(seq, matched):
            return False
        key = self._tail_key(seq)
        return key is not None and any(self._tail_key(other) == key for other in prefilling)

    def publish(self, seq: Sequence) -> None:
        """Offer the pages that are complete. Only computed or committed KV ever gets here."""
        if not self._enabled:
            return
        extend_page_hashes(seq.hashes, self._seed, seq.tokens, self._page_size)
        full = (seq.computed if seq.undrafted_from is None else seq.undrafted_from) // self._page_size
        for index in range(seq.published, full):
            self._pool.publish(seq.pages[index], seq.hashes[index])
            if self.host:
                self.host.save(seq.pages[index], seq.hashes[index])
        seq.published = full
        if seq.computed == seq.prompt_length and (key := self._tail_key(seq)):
            self._pool.publish(seq.pages[(seq.prompt_length - 1) // self._page_size], key)

    def _reusable(self, seq: Sequence) -> int:
        if seq.import_length:
            return min(len(seq.tokens), seq.import_length)
        # The token before each wanted prediction has to run, to give its logits.
        return min(len(seq.tokens), seq.score_from or len(seq.tokens)) - 1

    def _lacks_only_tail(self, seq: Sequence, matched: int) -> bool:
        wanted = seq.prompt_length - 1
        usable = self._enabled and not seq.import_length and self._reusable(seq) == wanted
        return usable and matched == wanted // self._page_size

    def _tail_key(self, seq: Sequence) -> bytes | None:
        if not (seq.sampling.has_siblings and self._share_tails):
            return None
        full, rest = divmod(seq.prompt_length - 1, self._page_size)
        tail = seq.tokens[full * self._page_size : seq.prompt_length - 1]
        return hash_tokens(seq.hashes[full - 1] if full else self._seed, tail) if rest else None
