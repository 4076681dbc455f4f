"""Settings of the KV transfer from a prefill worker to a decode worker."""

from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import setting


@dataclass(frozen=True)
class HandoffConfig:
    """Hand-off"""

    disaggregation_transfer_backend: Literal["auto", "tcp", "local", "mooncake", "nixl"] = setting(
        "auto", "How KV pages travel. auto chooses for each pair of workers."
    )
    disaggregation_ib_device: str | None = setting(
        None, "RDMA device, or a comma-separated list. Default: the active one nearest to the GPU."
    )
    grant_timeout: float = setting(
        30.0, "Seconds a computed prompt waits for room on decode before it finishes in place.", minimum=0
    )
    transfer_timeout: float = setting(10.0, "Seconds of silence that fail a hand-off.", minimum=0.1)
    transfer_layer_groups: int = setting(
        4, "A long chunk's KV leaves in this many parts, as its layers end. Not on `local`.", minimum=1
    )
