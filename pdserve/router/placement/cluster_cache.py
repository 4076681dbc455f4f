"""Where in the cluster a prompt's prefix is cached: on a worker's device or host, on a peer, or in storage.

All of it is a hint. A worker asks the peer and the storage itself, and decides whether to fetch.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence

from pdserve.common.config.routing import RoutingConfig
from pdserve.common.hashing import extend_page_hashes, fingerprint_seed, scoped_seed
from pdserve.common.peers import WorkerInfo, WorkerRef
from pdserve.common.stats import MAX_INDEXED_PAGES, TierReport, is_sampled
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.router.workers.state import Worker

KV_EVENT_SECONDS = 1.0  # for a worker to report the pages that it has computed
MAX_STORED_SAMPLES = 2 * MAX_INDEXED_PAGES  # in all stores together
PAGES_PER_SAMPLE = 8
UNREPORTED = TierReport()


def needs_index(config: RoutingConfig) -> bool:
    return config.policy == "cache_aware" or not config.disable_peer_fetch


def choose_heir(leaving: Worker, ready: list[Worker]) -> WorkerRef | None:
    """Who gets a draining worker's cache: one of its own pool if possible, with the most free pages."""

    def rank(worker: Worker) -> tuple[bool, int]:
        return worker.info.role == leaving.info.role, worker.status.pages.free if worker.status else 0

    able = (worker for worker in ready if not (leaving.cannot_reach(worker) or leaving.steps_with(worker)))
    heir = max(able, key=rank, default=None)
    return heir.info.ref if heir else None


def _tiers(worker: Worker) -> TierReport:
    return (worker.status and worker.status.tiers) or UNREPORTED


class StorageIndex:
    """A sample of the pages that workers have seen in one store. Like a store, it forgets the oldest."""

    def __init__(self) -> None:
        self.samples: OrderedDict[bytes, None] = OrderedDict()

    def add(self, hashes: Sequence[bytes], most: int) -> None:
        for each in hashes:
            self.samples[each] = None
            self.samples.move_to_end(each)
        while len(self.samples) > most:
            self.samples.popitem(last=False)

    def match(self, hashes: Sequence[bytes]) -> int:
        """The pages up to the last sample that is stored: on average 7 fewer than the store has."""
        pages = 0
        for count, each in enumerate(hashes, 1):
            if is_sampled(each):
                if each not in self.samples:
                    break
                pages = count
        return pages


class Holdings:
    """Who has how many pages of one prompt."""

    def __init__(
        self, hashes: Sequence[bytes], pages: dict[Worker, int], stored: dict[str, int], config: RoutingConfig
    ) -> None:
        self._hashes, self._pages, self._stored = hashes, pages, stored
        self._routes_by_cache = config.policy == "cache_aware"
        self._may_fetch = not config.disable_peer_fetch
        self._donors = [worker for worker in pages if pages[worker] and self._may_fetch]
        # Of those with equally much, one that has it on its device, and then the least loaded.
        self._donors.sort(key=lambda w: (-pages[w], w.index.on_host(hashes, pages[w]), len(w.requests)))

    def routed_by(self, worker: Worker) -> int:
        """Its own pages, if the policy looks at them."""
        return self._pages.get(worker, 0) if self._routes_by_cache else 0

    def donor_for(self, worker: Worker) -> Worker | None:
        best = next((donor for donor in self._donors if not donor.cannot_reach(worker)), None)
        return best if best and self._pages[best] > self._pages.get(worker, 0) else None

    def fetch_seconds(self, worker: Worker, pages: int) -> float:
        return pages * _tiers(worker).peer_seconds if self._may_fetch else math.inf

    def options(self, worker: Worker) -> Iterator[tuple[int, float]]:
        """The prefixes that `worker` could start from: each one's pages, and the seconds to get it."""
        own, tiers = self.routed_by(worker), _tiers(worker)
        yield own, worker.index.on_host(self._hashes, own) * tiers.host_seconds
        if not self._routes_by_cache:
            return
        if donor := self.donor_for(worker):
            pages = self._pages[donor]
            loading = min(pages - own, donor.index.on_host(self._hashes, pages)) * _tiers(donor).host_seconds
            yield pages, max(loading, self.fetch_seconds(worker, pages - own))
        if (pages := self._stored.get(tiers.storage, 0)) > own and not tiers.storage_problem:
            yield pages, (pages - own) * tiers.storage_seconds


class ClusterCache:
    def __init__(self, config: RoutingConfig, workers: Mapping[str, Worker]) -> None:
        self.workers = workers  # the membership's own, which it keeps up to date
        self.stores: dict[str, StorageIndex] = {}  # by name; each outlives the workers that wrote to it
        self._config = config

    def holdings(self, request: RoutedRequest, model: WorkerInfo) -> Holdings:
        if not needs_index(self._config) or request.job.sampling.skips_prefix_cache:
            return Holdings((), {}, {}, self._config)
        self._hash(request, model)
        self._read_stored()
        hashes, alive = request.hashes, ("ready", "draining")
        pages = {w: w.index.match(hashes) for w in self.workers.values() if w.state in alive}
        stored = {name: store.match(hashes) for name, store in self.stores.items()}
        return Holdings(hashes, pages, stored, self._config)

    def expect(self, request: RoutedRequest, worker: Worker, computed_at: float) -> None:
        worker.index.expect(request.hashes, computed_at + KV_EVENT_SECONDS)

    def finished(self, request: RoutedRequest, worker: Worker, now: float) -> None:
        """A conversation's next turn may come before the KV events that tell of this reply."""
        if not self._config.disable_peer_fetch:
            self._hash(request, worker.info)
            del request.hashes[(request.known - 1) // worker.info.page_size :]  # the last token has no KV
            self.expect(request, worker, now)
        request.hashes = []

    def _hash(self, request: RoutedRequest, model: WorkerInfo) -> None:
        if len(request.hashes) < request.known // model.page_size:
            seed = scoped_seed(fingerprint_seed(model.fingerprint), request.job.sampling.cache_scope)
            tokens, images = request.job.prompt + request.generated, request.job.sampling.images
            extend_page_hashes(request.hashes, seed, tokens, model.page_size, images)

    def _read_stored(self) -> None:
        for worker in self.workers.values():
            if worker.index.stored and (tiers := _tiers(worker)).storage:
                if tiers.storage not in self.stores:
                    in_use = {_tiers(each).storage for each in self.workers.values()}
                    self.stores = {
                        name: self.stores.get(name) or StorageIndex() for name in sorted(in_use) if name
                    }
                most = MAX_STORED_SAMPLES // len(self.stores)
                most = min(most, -(-tiers.storage_pages // PAGES_PER_SAMPLE) or most)
                self.stores[tiers.storage].add(list(worker.index.stored), most)
                worker.index.stored.clear()
