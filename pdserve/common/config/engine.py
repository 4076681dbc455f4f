"""Settings of the engine: devices, parallelism, batching and the KV caches. Names follow SGLang's flags."""

import re
from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError
from pdserve.common.peers import MAX_RANKS
from pdserve.common.topology import Topology

FOLDER_GB = 100


@dataclass(frozen=True)
class EngineConfig:
    """Engine"""

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes a GPU if there is one.")
    base_gpu_id: int = setting(0, "The first GPU to use.", minimum=0)
    gpu_id_step: int = setting(
        1, "The step between ranks' GPU ids. 0 puts all ranks on one GPU, for testing.", minimum=0
    )
    tp_size: int = setting(
        1,
        "Tensor-parallel size: the number of ranks (GPUs, or CPU processes) that the model is split across.",
        "--tp",
        "--tensor-parallel-size",
        minimum=1,
        maximum=MAX_RANKS,
    )
    ep_size: int = setting(
        1,
        "Divide the experts among this many groups of ranks. Within a group, each is tensor-parallel.",
        "--ep",
        "--expert-parallel-size",
        minimum=1,
    )
    attn_dp_size: int = setting(
        1, "Run attention in this many data-parallel sets of ranks, each with its own requests.", minimum=1
    )
    enable_dp_attention: bool = setting(False, "Take --attn-dp-size from --dp-size, as SGLang does.")
    dp_size: int = setting(1, "See --enable-dp-attention.", "--dp", "--data-parallel-size", minimum=1)
    pp_size: int = setting(
        1,
        "Pipeline-parallel size: divide the layers among this many stages of --tp-size ranks each.",
        "--pp",
        "--pipeline-parallel-size",
        minimum=1,
    )
    nnodes: int = setting(1, "The number of hosts that the worker's ranks are divided among.", minimum=1)
    node_rank: int = setting(0, "Which of those hosts this is.", minimum=0)
    dist_init_addr: str | None = setting(
        None, "HOST:PORT on the host with --node-rank 0, where the other hosts join.", "--nccl-init-addr"
    )
    dist_timeout: float = setting(1800.0, "Seconds to wait for the other hosts at start-up.", minimum=1)
    rank_timeout: float = setting(10.0, "A worker exits if one of its ranks is silent this long.", minimum=1)
    moe_a2a_backend: Literal["none", "nccl", "nixl"] = setting(
        "none",
        "nccl and nixl send tokens to their experts by all-to-all, in place of an all-reduce. Attention "
        "sets, overlap and balancing turn nccl on.",
    )
    moe_a2a_dtype: Literal["auto", "fp8", "full"] = setting(
        "auto",
        "How tokens travel to experts. auto takes fp8 where block-fp8 experts would round them anyway.",
    )
    enable_two_batch_overlap: bool = setting(
        False, "Run each batch in two halves, so that one computes while the other's tokens travel."
    )
    enable_eplb: bool = setting(False, "Move and copy experts while serving, to even out the ranks' load.")
    ep_num_redundant_experts: int = setting(
        0, "Spare places in each layer, over all ranks, for copies of busy experts.", minimum=0, maximum=4096
    )
    eplb_rebalance_num_iterations: int = setting(
        1000, "Steps between reviews of the experts' load.", minimum=1
    )
    single_rank: bool = setting(False, "Run one rank of the layout alone, for benchmarks.", hidden=True)
    cpu_threads: int | None = setting(None, "Number of torch CPU threads per worker.", minimum=1)
    mem_fraction_static: float | None = setting(
        None,
        "Fraction of device memory for weights, activations and the KV pool. "
        "Default: 0.92 of a GPU, or 0.2 of the host.",
        minimum=0.001,
        maximum=1,
    )
    max_total_tokens: int | None = setting(
        None, "The KV pool's size in tokens. Default: what memory allows, up to 65536 on the CPU.", minimum=1
    )
    page_size: int = setting(64, "Tokens per KV page (vLLM's block size).", minimum=1)
    chunked_prefill_size: int | None = setting(
        None, "Maximum prompt tokens per step; -1 for no limit. Default: 8192 on a GPU, 512 on the CPU."
    )
    max_running_requests: int = setting(256, "Maximum requests with allocated KV pages.", minimum=1)
    num_reserved_decode_tokens: int = setting(
        128, "KV tokens that admission reserves for each running request's output.", minimum=0
    )
    disable_radix_cache: bool = setting(False, "Turn prefix caching off.")
    disable_cuda_graph: bool = setting(False, "Run eagerly, without CUDA graphs.")
    disable_overlap_schedule: bool = setting(False, "Do not overlap scheduling with the GPU's work.")
    enable_deterministic_inference: bool = setting(
        False, "Give a request the same bits whatever the batch, the chunking, the cache hits or the worker."
    )
    enable_memory_saver: bool = setting(False, "Let /release_memory_occupation give device memory back.")
    enable_weights_cpu_backup: bool = setting(
        False, "The same, and keep released weights in host memory, so that resuming brings them back."
    )
    prefill_attention_backend: Literal["auto", "triton", "cudnn"] = setting(
        "auto", "auto takes the fastest for each chunk. With an fp8 KV cache, it may round queries to fp8."
    )
    radix_eviction_policy: Literal["lru", "lfu"] = setting(
        "lru", "Which cached pages are evicted first: the least recently or the least frequently used."
    )

    def __post_init__(self) -> None:
        check_chunk_size(self.chunked_prefill_size)
        if self.max_total_tokens and self.max_total_tokens < self.page_size:
            raise UsageError(
                f"--max-total-tokens {self.max_total_tokens} is less than one page of {self.page_size}: "
                "raise it"
            )
        self._check_ranks()

    @property
    def topology(self) -> Topology:
        attn_dp = max(self.attn_dp_size, self.dp_size)
        return Topology(self.pp_size, self.tp_size, attn_dp, self.ep_size, self.nnodes)

    @property
    def dispatch_flag(self) -> str | None:
        """A flag that makes tokens travel to their experts by all-to-all, if any does."""
        needs = {
            "--attn-dp-size": self.topology.attn_dp > 1,
            "--enable-eplb": self.enable_eplb,
            "--ep-num-redundant-experts": self.ep_num_redundant_experts,
            "--enable-two-batch-overlap": self.enable_two_batch_overlap,
            "--moe-a2a-dtype": self.moe_a2a_dtype != "auto",
            "--moe-a2a-backend": self.moe_a2a_backend != "none",
        }
        return next((flag for flag, is_given in needs.items() if is_given), None)

    @property
    def local_ranks(self) -> int:
        """The ranks that run on this host."""
        return 1 if self.single_rank else self.topology.ranks_per_host

    def _check_ranks(self) -> None:
        """What holds for any model. `pdserve up` may still replace the sizes, so they are checked later."""
        if self.dp_size > 1 and not self.enable_dp_attention:
            raise UsageError(
                "--dp-size is for data-parallel attention: add --enable-dp-attention, or start one worker "
                "for each copy of the model"
            )
        if min(self.attn_dp_size, self.dp_size) > 1 and self.attn_dp_size != self.dp_size:
            raise UsageError(
                f"--attn-dp-size {self.attn_dp_size} and --dp-size {self.dp_size} differ: give one"
            )
        if self.node_rank >= self.nnodes:
            raise UsageError(
                f"--node-rank {self.node_rank} is not one of --nnodes {self.nnodes}: hosts count from 0"
            )
        address = re.fullmatch(r".+:(\d{1,5})", self.dist_init_addr or "")
        if self.nnodes > 1 and not (address and 0 < int(address[1]) < 65536):
            raise UsageError("--nnodes needs --dist-init-addr: give every host the first one's HOST:PORT")

    @property
    def presumes_gpu(self) -> bool:
        return self.base_gpu_id > 0 or self.prefill_attention_backend != "auto"


@dataclass(frozen=True)
class HostCacheConfig:
    """Host cache"""

    enable_hierarchical_cache: bool = setting(False, "Keep a second, larger prefix cache in host memory.")
    hicache_size: float = setting(
        0.0, "The host cache's size per rank, in GB. Default: by --hicache-ratio.", minimum=0, maximum=1e6
    )
    hicache_ratio: float = setting(2.0, "Its size as a multiple of the KV pool's.", minimum=1, maximum=1e6)
    hicache_ranks: int = setting(1, "Ranks that start such a cache on this machine.", minimum=1, hidden=True)
    hicache_storage_backend: Literal["file", "mooncake"] | None = setting(
        None, "Keep cached pages in storage that all workers share: a folder, or a Mooncake Store."
    )
    hicache_storage_path: str | None = setting(None, "The folder, or the HOST:PORT of the store's master.")
    hicache_storage_size: float | None = setting(
        None,
        f"In GB. With file, the most that the folder holds ({FOLDER_GB} by default). "
        "With mooncake, the memory that each rank lends to the store (none by default).",
        minimum=1e-6,
        maximum=1e9,
    )

    def __post_init__(self) -> None:
        is_sized = self.hicache_size or self.hicache_ratio != HostCacheConfig.hicache_ratio
        if is_sized and not self.enable_hierarchical_cache:
            raise UsageError("the host cache is given a size, but is off: add --enable-hierarchical-cache")
        if (self.hicache_storage_path or self.hicache_storage_size) and not self.hicache_storage_backend:
            raise UsageError("storage is given a path or a size, but is off: add --hicache-storage-backend")

    @property
    def storage_bytes(self) -> int:
        default = FOLDER_GB if self.hicache_storage_backend == "file" else 0
        return int(1e9 * (self.hicache_storage_size or default))

    @property
    def storage_capacity(self) -> int:
        """In bytes, or 0 if it is unknown: a Mooncake Store's memory is that of other hosts."""
        return self.storage_bytes if self.hicache_storage_backend == "file" else 0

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
        if (self.enable_hierarchical_cache or self.hicache_storage_backend) and disable_radix_cache:
            flag = (
                "--enable-hierarchical-cache"
                if self.enable_hierarchical_cache
                else "--hicache-storage-backend"
            )
            raise UsageError(f"{flag} extends the cache that --disable-radix-cache turns off: give one")


def check_chunk_size(size: int | None) -> None:
    if size is not None and size < 1 and size != -1:
        raise UsageError(
            f"--chunked-prefill-size {size} makes no sense: give a positive size, or -1 for none"
        )
