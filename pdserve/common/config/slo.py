"""The latency limits that a cluster is asked to keep."""

from dataclasses import dataclass

from pdserve.common.config.field import setting


@dataclass(frozen=True)
class SloConfig:
    """SLOs"""

    slo_ttft_ms: float | None = setting(None, "Limit on TTFT, the time to first token.", minimum=0)
    slo_tpot_ms: float | None = setting(None, "Limit on TPOT, a request's mean time per token.", minimum=0)
    slo_itl_ms: float | None = setting(None, "Limit on a request's longest inter-token latency.", minimum=0)

    @property
    def limits_ms(self) -> dict[str, float]:
        """The limits that are set, by the names ttft, tpot and itl."""
        limits = {"ttft": self.slo_ttft_ms, "tpot": self.slo_tpot_ms, "itl": self.slo_itl_ms}
        return {name: limit for name, limit in limits.items() if limit is not None}
