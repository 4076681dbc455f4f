"""The flags that describe a simulated cluster. Those that a worker also has mean the same here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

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
        return self.describe(lambda role: Parallel())

    def describe(self, ranks: "Callable[[Role], Parallel]") -> str:
        pools = [
            f"{count} {role}" + (f" ({name})" if (name := ranks(role).name) else "")
            for role, count in self.pools.items()
            if count
        ]
        return (
            f"{' + '.join(pools).replace('colocated', 'co-located')}, chunks of {self.chunked_prefill_size}"
        )

    def in_sets(self, ranks: "Callable[[Role], Parallel]") -> "Layout":
        """With attention sets in place of workers."""
        prefill, decode, colocated = (n * ranks(role).attn_dp_size for role, n in self.pools.items())
        return Layout(prefill, decode, colocated, self.chunked_prefill_size)


@dataclass(frozen=True)
class Parallel:
    """One worker's GPUs"""

    tp_size: int = setting(1, "GPUs in each pipeline stage.", "--tp", "--tensor-parallel-size", minimum=1)
    attn_dp_size: int = setting(1, "Data-parallel attention sets among them.", minimum=1)
    ep_size: int = setting(1, "Groups of them that the experts are divided among.", "--ep", minimum=1)
    pp_size: int = setting(1, "Pipeline stages.", "--pp", minimum=1)
    ep_num_redundant_experts: int = setting(0, "Further copies of the busiest experts.", minimum=0)
    enable_two_batch_overlap: bool = setting(False, "Hide expert dispatch behind half a batch's arithmetic.")

    @property
    def gpus(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def attn_tp(self) -> int:
        return self.tp_size // self.attn_dp_size

    @property
    def dispatches(self) -> bool:
        """Whether tokens travel to their experts by all-to-all."""
        return bool(self.attn_dp_size > 1 or self.ep_num_redundant_experts or self.enable_two_batch_overlap)

    @property
    def name(self) -> str:
        sizes = {"TP": self.tp_size, "DP": self.attn_dp_size, "EP": self.ep_size, "PP": self.pp_size}
        words = [f"{kind}{size}" for kind, size in sizes.items() if size > 1]
        return " ".join(words + ["overlap"] * self.enable_two_batch_overlap)


@dataclass(frozen=True)
class Hardware:
    """Cluster"""

    gpu: str = setting("h100", "a100, h100, h200, b200, l40s, or a YAML file that describes a card.")
    profile: str = setting(
        "h100-8b",
        "Measured step times: files from `bench profile`, with commas between. Each replaces the estimate "
        "for its layout. The default is used only for the model and card that it was measured on.",
    )
    gpus_per_host: int = setting(8, "GPUs that share NVLink.", minimum=1, maximum=1024)
    collective_gbps: float = setting(
        2400.0, "A collective's speed within a host, for each GPU. It follows --gpu.", minimum=0.001
    )
    collective_us: float = setting(15.0, "The time that the smallest collective takes in a host.", minimum=0)
    network_collective_us: float = setting(40.0, "The same between hosts.", minimum=0)
    moe_a2a_backend: Literal["nccl", "nixl"] = setting(
        "nccl", "How the decodes of data-parallel attention reach their experts. nixl sends fewer bytes."
    )
    assume_deepep: bool = setting(False, "Send what DeepEP would, to compare with its users.", hidden=True)
    link_gbps: float = setting(
        400.0, "Each GPU's network link, in gigabits a second. It follows --gpu.", minimum=0.001
    )
    host_link_gbps: float = setting(400.0, "Between a GPU and its host cache, each way.", minimum=0.001)
    storage_gbps: float = setting(80.0, "Between a GPU and the storage tier, each way.", minimum=0.001)
    link_latency_ms: float = setting(
        0.2, "One-way time of a message, software included.", minimum=0, maximum=500
    )

    @property
    def pads_dispatch(self) -> bool:
        """Whether a step of decodes sends every rank room for every token."""
        return self.moe_a2a_backend == "nccl" and not self.assume_deepep


@dataclass(frozen=True)
class PoolConfig:
    """Cluster"""

    max_total_tokens: int | None = setting(
        None, "The KV pool's size in tokens. Default: what memory allows.", minimum=1, maximum=1 << 30
    )
    page_size: int = setting(EngineConfig.page_size, "Tokens in a KV page.", minimum=1)
    max_running_requests: int = setting(
        EngineConfig.max_running_requests, "Most requests running at once.", minimum=1, maximum=65536
    )
    num_reserved_decode_tokens: int = setting(
        EngineConfig.num_reserved_decode_tokens, "Room to grow for each running request.", minimum=0
    )
    disable_radix_cache: bool = setting(False, "Do not reuse the KV of earlier prompts.")
    radix_eviction_policy: Literal["lru", "lfu"] = setting("lru", "Which cached pages are evicted first.")
    mem_fraction_static: float | None = setting(
        None, "The share of a GPU's memory to use. Default: 0.92.", minimum=0.001, maximum=1
    )


@dataclass(frozen=True)
class Serving:
    """Model"""

    model_path: str | None = setting(
        None, "A hub name, a folder or a built-in shape. Only its config is read. Default: 8b.", "--model"
    )
    quantization: Literal["fp8", "none"] | None = setting(
        None, "fp8 quantises the weights at load; none dequantises them. Default: as they are stored."
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = setting("auto", "The KV cache's type.")
    speculative_acceptance: float | None = setting(
        None,
        "With --speculative-algorithm: the chance that a draft is accepted, if those before it were.",
        minimum=0,
        maximum=1,
    )
