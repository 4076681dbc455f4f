"""Everything that a router's process needs to know. It is sent to child processes as JSON."""

from dataclasses import dataclass, field
from typing import Literal

from pdserve.api.config import ApiConfig
from pdserve.api.protocols.responses.config import ResponseStoreConfig
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.net.secret import AccessConfig
from pdserve.observe.config import ObserveConfig
from pdserve.registry.etcd.location import EtcdConfig
from pdserve.router.placement.slo import SloTargets


@dataclass(frozen=True)
class FrontSpec:
    """For a router that is one worker's own HTTP server."""

    side: Literal["prefill", "decode"] | None
    allowed_prefill_hosts: str


@dataclass(frozen=True)
class RouterSpec:
    routing: RoutingConfig
    api: ApiConfig
    access: AccessConfig
    observe: ObserveConfig
    slo: SloConfig
    drain_timeout: float
    name: str = "router"  # in the log
    expected_workers: int | None = None
    # Where workers are found. With neither of these two, they register at the router itself.
    etcd_url: str | None = None
    worker_urls: tuple[str, ...] = ()
    etcd: EtcdConfig = field(default_factory=EtcdConfig)
    front: FrontSpec | None = None
    responses: ResponseStoreConfig = field(default_factory=ResponseStoreConfig)

    def __post_init__(self) -> None:
        for slo in self.routing.slo_by_model(self.slo).values() or [self.slo]:
            SloTargets.of(self.routing, slo)  # flags that disagree are refused before any process starts
