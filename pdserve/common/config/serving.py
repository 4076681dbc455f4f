"""The settings of models, engines, workers and routers. Names follow SGLang's flags."""

from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError
from pdserve.common.peers import MAX_RANKS

BOOTSTRAP_PORT = 8998  # where SGLang's routers expect a prefill worker, unless they are told
MECHANISMS = ("short", "slack", "deadlines", "hold", "roles")  # of adaptive placement


@dataclass(frozen=True)
class ModelConfig:
    """Model"""

    model_path: str = setting("", "A hub name, a folder, or a built-in shape such as 8b or 0.6b.", "--model")
    tokenizer_path: str | None = setting(None, "Take the tokenizer from this hub name or folder instead.")
    served_model_name: str | None = setting(None, "The name that clients see. Default: the model path.")
    revision: str | None = setting(None, "The hub branch, tag or commit.")
    load_format: Literal["auto", "safetensors", "dummy"] = setting(
        "auto", "dummy gives seeded random weights, equal on every worker."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "auto is float32 on the CPU, and the checkpoint's 16-bit type on a GPU."
    )
    quantization: Literal["fp8"] | None = setting(None, "Quantise the weights at load.")
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = setting("auto", "auto follows --dtype.")
    context_length: int | None = setting(
        None, "Most tokens in a prompt and its reply. Default: the model's.", minimum=2
    )
    skip_tokenizer_init: bool = setting(False, "Serve token ids only.")


@dataclass(frozen=True)
class EngineConfig:
    """Engine"""

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes a GPU if there is one.")
    base_gpu_id: int = setting(0, "The first GPU to use.", minimum=0)
    gpu_id_step: int = setting(
        1, "From one rank's GPU to the next. 0 puts all ranks on one, for testing.", minimum=0
    )
    tp_size: int = setting(
        1,
        "GPUs, or CPU processes, that share the model.",
        "--tp",
        "--tensor-parallel-size",
        minimum=1,
        maximum=MAX_RANKS,
    )
    ep_size: int = setting(
        1,
        "Deal whole experts out to this many sets of those ranks.",
        "--ep",
        "--expert-parallel-size",
        minimum=1,
    )
    cpu_threads: int | None = setting(None, "Threads for a worker's CPU arithmetic.", minimum=1)
    mem_fraction_static: float | None = setting(
        None,
        "Share of the device's memory for weights, working memory and KV pool. "
        "Default: 0.92 of a GPU, or 0.2 of the host.",
        minimum=0.001,
        maximum=1,
    )
    max_total_tokens: int | None = setting(
        None, "The KV pool's size in tokens. Default: what memory allows, up to 65536 on the CPU.", minimum=1
    )
    page_size: int = setting(64, "Tokens in a KV page.", minimum=1)
    chunked_prefill_size: int | None = setting(
        None, "Most prompt tokens in a step; -1 for no limit. Default: 8192 on a GPU, 512 on the CPU."
    )
    max_running_requests: int = setting(256, "Most requests that hold pages at once.", minimum=1)
    num_reserved_decode_tokens: int = setting(
        128, "Room to grow that admission leaves for each running request.", minimum=0
    )
    disable_radix_cache: bool = setting(False, "Do not reuse the KV of earlier prompts.")
    disable_cuda_graph: bool = setting(False, "Launch every kernel by itself.")
    disable_overlap_schedule: bool = setting(False, "Read each step's tokens before planning the next.")
    prefill_attention_backend: Literal["auto", "triton", "cudnn"] = setting(
        "auto", "auto takes cuDNN for long chunks and Triton for the rest."
    )

    def __post_init__(self) -> None:
        check_chunk_size(self.chunked_prefill_size)
        if self.max_total_tokens and self.max_total_tokens < self.page_size:
            raise UsageError(
                f"--max-total-tokens {self.max_total_tokens} is less than one page of {self.page_size}: "
                "raise it"
            )

    @property
    def presumes_gpu(self) -> bool:
        return self.base_gpu_id > 0 or self.prefill_attention_backend != "auto"


def check_chunk_size(size: int | None) -> None:
    if size is not None and size < 1 and size != -1:
        raise UsageError(
            f"--chunked-prefill-size {size} makes no sense: give a positive size, or -1 for none"
        )


@dataclass(frozen=True)
class HostCacheConfig:
    """Host cache"""

    enable_hierarchical_cache: bool = setting(False, "Keep a second, larger prefix cache in host memory.")
    hicache_size: float = setting(
        0.0, "Its size for each rank, in GB. Default: by --hicache-ratio.", minimum=0, maximum=1e6
    )
    hicache_ratio: float = setting(2.0, "Its size as a multiple of the KV pool.", minimum=1, maximum=1e6)
    hicache_ranks: int = setting(1, "Ranks that start such a cache on this machine.", minimum=1, hidden=True)

    def __post_init__(self) -> None:
        is_sized = self.hicache_size or self.hicache_ratio != HostCacheConfig.hicache_ratio
        if is_sized and not self.enable_hierarchical_cache:
            raise UsageError("the host cache is given a size, but is off: add --enable-hierarchical-cache")

    def pages(self, page_bytes: int, pool_pages: int) -> int:
        pages = int(
            self.hicache_size * 1e9 // page_bytes if self.hicache_size else self.hicache_ratio * pool_pages
        )
        if not pages:
            raise UsageError(
                f"--hicache-size {self.hicache_size:g} is under one page of {page_bytes} bytes: raise it"
            )
        return pages

    def check(self, disable_radix_cache: bool) -> None:
        if self.enable_hierarchical_cache and disable_radix_cache:
            raise UsageError(
                "--enable-hierarchical-cache extends the cache that --disable-radix-cache turns off: give one"
            )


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


@dataclass(frozen=True)
class WorkerConfig:
    """Worker"""

    disaggregation_mode: Literal["null", "colocated", "prefill", "decode"] = setting(
        "null", "The worker's role. null is SGLang's name for colocated, which does both."
    )
    registry: str | None = setting(
        None, "Where to register: a router's http:// URL, or etcd://HOST,HOST/PREFIX. Without it, see --port."
    )
    port: int = setting(
        30000, "With no --registry, the worker serves HTTP itself, on this port.", minimum=0, maximum=65535
    )
    allowed_prefill_hosts: str = setting(
        "127.0.0.0/8,::1,localhost",
        "The names, addresses and networks that a request's bootstrap_host may be, with commas between.",
    )
    host: str = setting("127.0.0.1", "The address to listen on.")
    advertise_host: str | None = setting(
        None, "The address that others dial. Default: --host, or for 0.0.0.0 the one facing the registry."
    )
    disaggregation_bootstrap_port: int | None = setting(
        None,
        "The port for control messages. Default: 8998 for prefill with no --registry, else a free one.",
        minimum=0,
        maximum=65535,
    )
    transfer_port: int = setting(
        0, "The port for KV pages over tcp; 0 takes a free one.", minimum=0, maximum=65535
    )

    @property
    def role(self) -> Literal["prefill", "decode", "colocated"]:
        return "colocated" if self.disaggregation_mode == "null" else self.disaggregation_mode


@dataclass(frozen=True)
class PatienceConfig:
    """Stopping"""

    drain_timeout: float = setting(
        120.0, "After SIGTERM or a drain, seconds to wait for requests to move or finish.", minimum=0
    )
    watchdog_timeout: float = setting(300.0, "A worker exits if one step takes this many seconds.", minimum=1)


@dataclass(frozen=True)
class ListenConfig:
    """Router"""

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(30000, "The HTTP port.", minimum=0, maximum=65535)
    router_processes: int = setting(1, "Processes that share the port.", minimum=1, maximum=64)


@dataclass(frozen=True)
class EtcdConfig:
    """etcd"""

    etcd_cacert: str | None = setting(None, "Use TLS, and trust the authorities in this PEM file.")
    etcd_cert: str | None = setting(None, "Use TLS, and show the client certificate in this PEM file.")
    etcd_key: str | None = setting(None, "The PEM file with the private key of --etcd-cert.")
    etcd_user: str | None = setting(None, "The user to log in as.")
    etcd_password: str | None = setting(None, "The password of --etcd-user.", secret=True)


@dataclass(frozen=True)
class RoutingConfig:
    """Routing"""

    max_queued_requests: int = setting(
        2048, "Most requests waiting for a first token; the excess gets 429.", minimum=1
    )
    max_retries: int = setting(3, "Times a request may continue on another worker after a fault.", minimum=0)
    failover_timeout: float = setting(
        60.0, "Seconds that a request waits when no worker at all is left to continue it.", minimum=0
    )
    worker_timeout: float = setting(
        4.0, "Seconds of silence after which a worker is passed over.", minimum=0.5
    )
    policy: Literal["cache_aware", "power_of_two", "round_robin", "random"] = setting(
        "cache_aware", "How a worker is chosen from its pool."
    )
    placement: Literal["fixed", "adaptive"] | None = setting(
        None,
        "adaptive decides from the SLOs where and when each prompt is computed, and changes workers' roles. "
        "Default: adaptive with both --slo-ttft-ms and --slo-itl-ms.",
    )
    adaptive_without: str = setting(
        "", f"Parts of adaptive placement to switch off, with commas between: {', '.join(MECHANISMS)}."
    )
    max_deferral: float = setting(
        20.0, "Seconds past its first-token limit for which a request may yield to others.", minimum=0
    )

    def __post_init__(self) -> None:
        if unknown := sorted(self.mechanisms_off - set(MECHANISMS)):
            raise UsageError(f"--adaptive-without has no part {unknown[0]!r}: give {', '.join(MECHANISMS)}")

    @property
    def mechanisms_off(self) -> set[str]:
        return set(self.adaptive_without.replace(",", " ").split())
