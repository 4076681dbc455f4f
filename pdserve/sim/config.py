"""The flags that describe a simulated cluster. Those that a worker also has mean the same here."""

from dataclasses import dataclass

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.field import setting
from pdserve.common.peers import Role

MAX_WORKERS = 1024
USUAL_CHUNK = 8192


@dataclass(frozen=True)
class Layout:
    """Workers"""

    prefill: int = setting(
        0, "Prefill workers. With no count at all, 1 of these and 1 decode.", minimum=0, maximum=MAX_WORKERS
    )
    decode: int = setting(0, "Decode workers.", minimum=0, maximum=MAX_WORKERS)
    colocated: int = setting(0, "Workers that do both.", minimum=0, maximum=MAX_WORKERS)
    chunked_prefill_size: int = setting(USUAL_CHUNK, "Most prompt tokens in a step; -1 for no limit.")

    @property
    def pools(self) -> dict[Role, int]:
        return {"prefill": self.prefill, "decode": self.decode, "colocated": self.colocated}

    @property
    def workers(self) -> int:
        return self.prefill + self.decode + self.colocated

    @property
    def name(self) -> str:
        counts = " + ".join(f"{count} {role}" for role, count in self.pools.items() if count)
        return f"{counts.replace('colocated', 'co-located')}, chunks of {self.chunked_prefill_size}"


@dataclass(frozen=True)
class Hardware:
    """Cluster"""

    profile: str = setting("h100-8b", "Step times: a file from `bench profile`, or h100-8b.")
    tp_size: int = setting(
        1, "GPUs in each worker, by a model of the collectives.", "--tp", "--tensor-parallel-size", minimum=1
    )
    collective_gbps: float = setting(2400.0, "An all-reduce's speed on each GPU's link.", minimum=0.001)
    collective_us: float = setting(15.0, "The time that the smallest all-reduce takes.", minimum=0)
    link_gbps: float = setting(400.0, "Each GPU's link, in gigabits a second.", minimum=0.001)
    host_link_gbps: float = setting(400.0, "Between a GPU and its host cache, each way.", minimum=0.001)
    link_latency_ms: float = setting(
        0.2, "One-way time of a message, software included.", minimum=0, maximum=500
    )


@dataclass(frozen=True)
class PoolConfig:
    """Cluster"""

    max_total_tokens: int | None = setting(
        None, "The KV pool's size in tokens. Default: the profile's.", minimum=1, maximum=1 << 30
    )
    page_size: int = setting(EngineConfig.page_size, "Tokens in a KV page.", minimum=1)
    max_running_requests: int = setting(
        EngineConfig.max_running_requests, "Most requests running at once.", minimum=1, maximum=65536
    )
    num_reserved_decode_tokens: int = setting(
        EngineConfig.num_reserved_decode_tokens, "Room to grow for each running request.", minimum=0
    )
    disable_radix_cache: bool = setting(False, "Do not reuse the KV of earlier prompts.")
