"""The requests that wait for their first token, and which of them give way when there are too many."""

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

    def to_shed(self, newcomers: list[RoutedRequest], excess: int) -> list[RoutedRequest]:
        """So many requests that have less right to wait than the newcomers; or none, if there are too few.

        Those have a lower priority, or the same and a tenant with more of the queue for its share. The newest
        go first. A batch that has begun to answer stays, since the work on it would be lost.
        """
        priority, tenant, share = min(map(_kind, newcomers))
        held = Counter({tenant: len(newcomers)})
        for (_, name, _), requests in self._by_kind.items():
            held[name] += len(requests)
        shed: list[RoutedRequest] = []
        for kind in sorted(self._by_kind, key=lambda kind: (kind[0], -held[kind[1]] / kind[2])):
            their_priority, theirs, their_share = kind
            for request in reversed(self._by_kind[kind]):
                has_more = theirs != tenant and (held[theirs] - 1) / their_share >= held[tenant] / share
                if their_priority > priority or (their_priority == priority and not has_more):
                    break
                if not (request.group and request.group.has_answer):
                    shed.append(request)
                    held[theirs] -= 1
                if len(shed) == excess:
                    return shed
        return []
