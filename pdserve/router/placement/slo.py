"""The SLOs, as adaptive placement uses them."""

import math
from dataclasses import dataclass

from pdserve.common.config.routing import MECHANISMS, RoutingConfig, SloConfig
from pdserve.common.errors import UsageError
from pdserve.common.request import Limits
from pdserve.router.dispatch.requests import RoutedRequest, Urgency

RELEASE_SHARE = 0.98  # of the TTFT limit, since the client's clock started before the router's
STEPS_PER_TTFT = 10  # a new prompt waits for the steps already launched, so each must be short


@dataclass(frozen=True)
class SloTargets:
    """In seconds. A limit that is not set is infinite, as all are with fixed placement."""

    ttft: float = math.inf
    itl: float = math.inf
    deferral: float = math.inf
    is_adaptive: bool = False
    uses: frozenset[str] = frozenset()  # of MECHANISMS
    round: float = math.inf  # the ITL limit alone: a round of drafts is a longer step, but lowers TPOT

    @classmethod
    def of(cls, config: RoutingConfig, slo: SloConfig) -> "SloTargets":
        limits = {name: ms / 1000 for name, ms in slo.limits_ms.items()}
        if config.placement == "fixed" or not (config.placement or {"ttft", "itl"} <= limits.keys()):
            return cls()
        if not limits:
            raise UsageError("--placement adaptive works from SLOs: add --slo-ttft-ms and --slo-itl-ms")
        if zero := next((name for name, limit in limits.items() if not limit > 0), None):
            raise UsageError(f"no request can keep --slo-{zero}-ms 0: for no limit, leave the flag out")
        itl = min(limits.get("itl", math.inf), limits.get("tpot", math.inf))
        uses = frozenset(MECHANISMS) - config.mechanisms_off
        if not {"ttft", "itl"} <= limits.keys():  # withholding a first token trades TTFT for ITL
            uses -= {"hold"}
        return cls(
            limits.get("ttft", math.inf), itl, config.max_deferral, True, uses, limits.get("itl", math.inf)
        )

    @property
    def step(self) -> float:
        """The longest step that computes a prompt."""
        return self.ttft / STEPS_PER_TTFT

    def deadline(self, request: RoutedRequest) -> float:
        return request.arrived_at + self.ttft

    def overdue_at(self, request: RoutedRequest) -> float:
        return self.deadline(request) + self.deferral

    def latest_release(self, request: RoutedRequest) -> float:
        """When a withheld first token must be sent."""
        return request.arrived_at + RELEASE_SHARE * self.ttft

    def describe(self) -> str:
        if self.is_adaptive:
            return f"placement is adaptive, with {', '.join(sorted(self.uses)) or 'pacing alone'}"
        return "placement is fixed; it adapts with both --slo-ttft-ms and --slo-itl-ms"

    def limits(self, request: RoutedRequest, now: float) -> Limits | None:
        if not self.is_adaptive:
            return None
        latest = max(0.0, self.overdue_at(request) - now)
        if request.generated or self.ttft == math.inf:
            return Limits(0.0, latest, self.itl, self.step, self.round)
        due = max(0.0, self.deadline(request) - now) if request.urgency is Urgency.ON_TIME else latest
        return Limits(due, latest, self.itl, self.step, self.round)
