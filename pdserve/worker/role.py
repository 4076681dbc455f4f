"""Who may change this worker's role: an operator, or else the one router that has its lease.

The lease goes to the candidate with the lowest name, and lasts while that router's session does. Every
worker applies the same rule, so they agree on the holder without a registry.
"""

from pdserve.common.messages import SetRole
from pdserve.common.peers import Role


class RoleKeeper:
    def __init__(self) -> None:
        self.is_pinned = False
        self._candidates: dict[bytes, str] = {}

    @property
    def lease_holder(self) -> str | None:
        return min(self._candidates.values(), default=None)

    def hear(self, session: bytes, candidate: str | None) -> None:
        if candidate is not None:
            self._candidates[session] = candidate

    def forget(self, session: bytes) -> None:
        self._candidates.pop(session, None)

    def decide(self, session: bytes, request: SetRole) -> Role | None:
        """The role to take, if the request names one and its sender is allowed to."""
        if request.by_hand:
            self.is_pinned = request.role is not None
        elif self.is_pinned or (name := self._candidates.get(session)) is None or name != self.lease_holder:
            return None
        return request.role
