"""The requests that wait for their first token, and which of them give way when there are too many."""

import itertools
from collections import Counter

from pdserve.router.dispatch.requests import RoutedRequest

Kind = tuple[int, str, float]  # priority, tenant and its share


def _kind(request: RoutedRequest) -> Kind:
    return request.job.sampling.priority, request.flow.tenant, request.flow.share


class Unanswered:
    def __init__(self) -> None:
        self.count = 0
        self._by_kind: dict[Kind, dict[RoutedRequest, None]] = {}  # ordered sets, oldest first

    def add(self, request: RoutedRequest) -> None:
        self._by_kind.setdefault(_kind(request), {})[request] = None
        self.count += 1

    def remove(self, request: RoutedRequest) -> None:
        del self._by_kind[kind := _kind(request)][request]
        if not self._by_kind[kind]:
            del self._by_kind[kind]
        self.count -= 1

    def counts(self) -> Counter[Kind]:
        return Counter({kind: len(requests) for kind, requests in self._by_kind.items()})

    def to_shed(
        self, newcomers: list[RoutedRequest], excess: int, elsewhere: Counter[Kind]
    ) -> list[RoutedRequest] | None:
        """Find `excess` requests with less right to wait than the newcomers, or return None.

        Those have a lower priority, or the same and a tenant with more of the queue for its share. The newest
        go first. Some are not returned, and so stay beyond the limit: those that wait `elsewhere`, and those
        of a batch that has begun to answer, since the work on it would be lost.
        """
        priority, tenant, share = min(map(_kind, newcomers))
        counts, held = self.counts() + elsewhere, Counter({tenant: len(newcomers)})
        for (_, name, _), count in counts.items():
            held[name] += count
        shed: list[RoutedRequest] = []
        for kind in sorted(counts, key=lambda kind: (kind[0], -held[kind[1]] / kind[2])):
            their_priority, theirs, their_share = kind
            own = reversed(self._by_kind.get(kind, {}))
            sheddable = (each for each in own if not (each.group and each.group.has_answer))
            for _ in range(counts[kind]):
                has_more = theirs != tenant and (held[theirs] - 1) / their_share >= held[tenant] / share
                if their_priority > priority or (their_priority == priority and not has_more):
                    break
                shed += itertools.islice(sheddable, 1)
                held[theirs] -= 1
                if not (excess := excess - 1):
                    return shed
        return None
