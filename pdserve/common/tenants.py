"""Tenants, and the fair order in which their requests wait."""

from typing import Annotated

from msgspec import Meta, Struct

Limit = Annotated[int, Meta(ge=1, lt=1 << 62)]
Share = Annotated[float, Meta(ge=0.001, le=1000)]
TenantName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._@-]{0,63}\Z")]


class Tenant(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the holder of an API key may do. A limit of None is no limit."""

    name: TenantName
    models: tuple[str, ...] | None = None
    max_priority: Annotated[int, Meta(gt=-(1 << 31), lt=1 << 31)] = 0
    requests_per_minute: Limit | None = None
    tokens_per_minute: Limit | None = None
    max_concurrency: Limit | None = None
    share: Share = 1.0


class Flow(Struct, frozen=True, omit_defaults=True):
    """Whose turn a job takes in a queue."""

    tenant: Annotated[str, Meta(max_length=64)] = ""
    share: Share = 1.0
    group: Annotated[str, Meta(max_length=64)] = ""  # names an HTTP request that has several jobs


class FairQueuing:
    """Start-time fair queuing. Each job gets a *turn* as it arrives, and the lowest turn is served first.

    A turn is the work that the job's flow has ahead of it, divided by its share, counted from the turn now
    being served. A tenant's requests are one flow, so they keep their order. Each further job of a request
    is in that request's own flow, so a batch of prompts takes turns with the requests that come after it.
    """

    def __init__(self) -> None:
        self._now = 0.0
        self._next: dict[str, float] = {}  # by tenant
        self._next_in_group: dict[str, dict[str, float]] = {}  # by tenant, then by group

    def take_turn(self, flow: Flow, tokens: int) -> float:
        groups, work = self._next_in_group.setdefault(flow.tenant, {}), tokens / flow.share
        if flow.group in groups:
            turn = max(self._now, groups[flow.group])
            groups[flow.group] = turn + work * len(groups)  # a tenant's batches divide its share
            return turn
        turn = max(self._now, self._next.get(flow.tenant, 0))
        self._next[flow.tenant] = turn + work
        if flow.group:
            unfinished = {group: later for group, later in groups.items() if later > self._now}
            self._next_in_group[flow.tenant] = unfinished | {flow.group: turn + work}
        return turn

    def serve(self, turn: float, is_last: bool) -> None:
        """Once nobody waits, nobody is behind or ahead."""
        self._now = max(self._now, turn)
        if is_last:
            self._next.clear()
            self._next_in_group.clear()
