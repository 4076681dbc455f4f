"""Settings of a worker process: its role, its addresses and its shutdown."""

from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import port_setting, setting

BOOTSTRAP_PORT = 8998  # where SGLang's routers expect a prefill worker, unless they are told


@dataclass(frozen=True)
class WorkerConfig:
    """Worker"""

    disaggregation_mode: Literal["null", "colocated", "prefill", "decode"] = setting(
        "null", "The worker's role. null is SGLang's name for colocated, which does both."
    )
    registry: str | None = setting(
        None, "Where to register: a router's http:// URL, or etcd://HOST,HOST/PREFIX. Without it, see --port."
    )
    port: int = port_setting(30000, "With no --registry, the worker serves HTTP itself, on this port.")
    allowed_prefill_hosts: str = setting(
        "127.0.0.0/8,::1,localhost",
        "Comma-separated names, addresses and networks that are allowed as a request's bootstrap_host.",
    )
    host: str = setting("127.0.0.1", "The address to listen on.")
    advertise_host: str | None = setting(
        None,
        "The address that others connect to. Default: --host, or for 0.0.0.0 the one facing the registry.",
    )
    disaggregation_bootstrap_port: int | None = port_setting(
        None, "The port for control messages. Default: 8998 for prefill with no --registry, else a free one."
    )
    transfer_port: int = port_setting(0, "The port for KV pages over tcp; 0 takes a free one.")

    @property
    def role(self) -> Literal["prefill", "decode", "colocated"]:
        return "colocated" if self.disaggregation_mode == "null" else self.disaggregation_mode


@dataclass(frozen=True)
class ShutdownConfig:
    """Stopping"""

    drain_timeout: float = setting(
        120.0, "After SIGTERM or a drain, seconds to wait for requests to migrate or finish.", minimum=0
    )
    watchdog_timeout: float = setting(300.0, "A worker exits if one step takes this many seconds.", minimum=1)
