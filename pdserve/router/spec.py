"""Everything that a router's process needs to know. It travels to child processes as JSON."""

from dataclasses import dataclass, field

from pdserve.api.config import ApiConfig
from pdserve.common.config import EtcdConfig, RoutingConfig
from pdserve.common.secret import AccessConfig
from pdserve.common.slo import SloConfig
from pdserve.observe.config import ObserveConfig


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
    # Set if it is the HTTP front of one worker: the hosts that a request may tell that worker to dial.
    allowed_prefill_hosts: str | None = None

    @property
    def is_front(self) -> bool:
        return self.allowed_prefill_hosts is not None
