"""A loaded model with its KV pool, runner and scheduler, and the loop for offline batches."""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from pdserve.common.config import EngineConfig, ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.hashing import fingerprint_seed
from pdserve.common.layout import KVLayout
from pdserve.common.memory import KV_REGION, Region
from pdserve.common.messages import Leg
from pdserve.common.request import Delta, Failure, Job
from pdserve.common.speculation import SpeculationConfig
from pdserve.engine.grammar import Grammars
from pdserve.engine.graphs import mixed_sizes
from pdserve.engine.memory import MemoryBudget, allocate_pool
from pdserve.engine.runner import LaunchedStep, Runner
from pdserve.engine.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.sequence import Sequence, unfit
from pdserve.engine.speculation.loading import draft_pools, load_drafter
from pdserve.engine.speculation.policy import RoundSizes
from pdserve.engine.speculation.runner import SpeculativeRunner
from pdserve.engine.speculation.scheduler import SpeculativeScheduler
from pdserve.engine.step import MAX_STEPS_IN_FLIGHT
from pdserve.kernels.cpu import CpuKernels
from pdserve.kernels.interface import KernelLimits, Kernels
from pdserve.kernels.reference.linear import FP8
from pdserve.models.blocks import Parts
from pdserve.models.decoder import Decoder
from pdserve.models.draft_files import DraftFiles, open_drafter
from pdserve.models.files import ModelFiles, open_model
from pdserve.models.group import Group
from pdserve.models.rope import cos_sin_table, describe_rope
from pdserve.models.spec import ModelSpec
from pdserve.models.weights import Checkpoint, DummyWeights, Loader, Precision

log = logging.getLogger(__name__)

GPU_CHUNK_TOKENS, CPU_CHUNK_TOKENS = 8192, 512

Pools = dict[str, tuple[KVLayout, torch.dtype]]  # by region; all share their page numbers


def choose_device(config: EngineConfig, rank: int = 0) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    last = config.base_gpu_id + (config.tp_size - 1) * config.gpu_id_step
    if last >= torch.cuda.device_count():
        raise UsageError(
            f"GPU {last} was asked for but torch {torch.__version__} sees {torch.cuda.device_count()}: check "
            "the driver, CUDA_VISIBLE_DEVICES, --base-gpu-id and --tp-size, or use --device cpu"
        )
    return torch.device("cuda", config.base_gpu_id + rank * config.gpu_id_step)


def _choose_dtype(config: ModelConfig, files: ModelFiles, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if files.spec.stored_dtype == "float16" else torch.bfloat16


def _chunk_tokens(config: EngineConfig, device: torch.device, context_length: int) -> int:
    size = config.chunked_prefill_size
    if size is None:
        return GPU_CHUNK_TOKENS if device.type == "cuda" else CPU_CHUNK_TOKENS
    if size < 1 and size != -1:
        raise UsageError(
            f"--chunked-prefill-size {size} makes no sense: give a positive size, or -1 for none"
        )
    return context_length if size == -1 else size


def _kernels(limits: KernelLimits, device: torch.device, spec: ModelSpec, page_size: int) -> Kernels:
    if device.type == "cpu":
        return CpuKernels()
    from pdserve.kernels.cuda.backend import CudaKernels

    CudaKernels.check_supported(spec.head_dim, page_size)
    if spec.latent:
        CudaKernels.check_latent_rank(spec.latent.rank)
    return CudaKernels(limits, device)


class Engine:
    def __init__(
        self,
        model: ModelConfig,
        config: EngineConfig,
        group: Group | None = None,
        speculation: SpeculationConfig | None = None,
    ) -> None:
        """With several ranks, all build an engine at once; only the first one's scheduler is used."""
        self.group = group or Group()
        if config.tp_size != self.group.shard.size:
            raise UsageError("tensor parallelism needs a process for each rank: use `pdserve up` or `worker`")
        self.device = choose_device(config, self.group.shard.rank)
        self._cpu_threads = config.cpu_threads
        # cuDNN's plans and cuBLAS's handles belong to a thread, so one thread warms up and launches.
        self.launcher = ThreadPoolExecutor(1, "launch", self.enter_thread)
        self.launcher.submit(self._load, model, config, speculation or SpeculationConfig()).result()

    def _load(self, model: ModelConfig, config: EngineConfig, speculation: SpeculationConfig) -> None:
        files = open_model(model)
        self.card, spec = files.card, files.spec
        spec.check_sizes(config.tp_size, config.ep_size)
        draft = open_drafter(speculation, model, files, config.tp_size)
        dtype = _choose_dtype(model, files, self.device)
        kv_dtype = dtype if model.kv_cache_dtype == "auto" else FP8
        self.layout = spec.kv_layout(config.page_size, kv_dtype.itemsize)  # of all ranks together
        pools = {KV_REGION: (self.layout, kv_dtype)}
        pools |= draft_pools(draft, config.page_size, dtype, kv_dtype) if draft else {}
        self.layouts = {name: layout for name, (layout, _) in pools.items()}
        own = {name: (layout.of(self.group.shard), kind) for name, (layout, kind) in pools.items()}
        # Lookup guesses better from the latest tokens, and on a CPU there is no device to keep busy.
        looks_up_on_cpu = speculation.speculative_algorithm == "NGRAM" and self.device.type == "cpu"
        self.depth = 1 if config.disable_overlap_schedule or looks_up_on_cpu else MAX_STEPS_IN_FLIGHT
        self.grammars = Grammars(self.card)
        context_length, sequences = self.card.context_length, config.max_running_requests
        chunk_tokens = _chunk_tokens(config, self.device, context_length)
        limits = KernelLimits(
            chunk_tokens + sequences, sequences, context_length, config.prefill_attention_backend
        )

        budget = MemoryBudget(self.device, config)
        is_fp8 = bool(model.quantization) or spec.stored_fp8
        weight_bytes = spec.layer_parameters * (1 if is_fp8 else dtype.itemsize)
        wide_parameters = spec.embedding_parameters + (draft.parameters if draft else 0)
        weight_bytes = (weight_bytes + wide_parameters * dtype.itemsize) // config.tp_size
        budget.check_weights(weight_bytes)
        self.weight_bytes = weight_bytes
        log.info("loading %s on %s", model.model_path, self.device)
        try:
            source = Checkpoint(files.weights) if files.weights else DummyWeights(self.device)
            precision = Precision(dtype, bool(model.quantization), spec.scale_block)
            loader = Loader(source, self.device, precision, self.group.shard)
            kernels = _kernels(limits, self.device, spec, config.page_size)
            cos_sin = cos_sin_table(spec.rope, spec.head_dim, context_length).to(self.device)
            decoder = Decoder(Parts(spec, loader, kernels, self.group, cos_sin, config.ep_size))
            self.runner, drafter = self._make_runner(decoder, limits, speculation, draft)
            on_gpu = self.device.type == "cuda"
            held, working = self._measure(own) if on_gpu else (weight_bytes, 0)
            page_bytes = sum(layout.page_bytes for layout, _ in own.values())
            pages = self.group.least(budget.pool_pages(page_bytes, held, working), self.device)
            self.regions = self._allocate(own, pages)
            self.pool = self.runner.pools[0]
            log.info("KV pool of %d tokens, %.2f GiB", pages * config.page_size, pages * page_bytes / 2**30)
            has_graphs = on_gpu and self.group.capturable and not config.disable_cuda_graph
            self.runner.warm_up(capture_graphs=has_graphs)
        except torch.OutOfMemoryError:
            raise UsageError(
                f"{self.device} ran out of memory during start-up: lower --mem-fraction-static, "
                "--chunked-prefill-size or --max-running-requests, or free memory on the device"
            ) from None
        routing = spec.experts and spec.experts.routing
        self.fingerprint = {
            "weights": f"{int(self.group.gather(loader.checksum[None]).sum()) % 2**64:016x}",
            "rope": describe_rope(spec.rope),
            "norm epsilon": str(spec.norm_eps),
            "sliding window": str(spec.window or "none"),
            "attention heads": str(spec.heads),
            "expert routing": repr(routing) if routing else "none",
            "tokenizer": _digest(self.card.tokenizer_json) if self.card.tokenizer_json else "none",
            "dtype": str(dtype).removeprefix("torch."),
            "KV dtype": str(kv_dtype).removeprefix("torch."),
            "quantization": "fp8" if is_fp8 else "none",
            "page size": str(config.page_size),
            "KV shape": f"{spec.layers} layers of {spec.kv_heads} heads of {self.layout.head_dim}",
            "draft model": drafter,
        }
        scheduling = SchedulerConfig(
            total_pages=pages,
            page_size=config.page_size,
            chunk_tokens=chunk_tokens,
            max_running=sequences,
            reserved_tokens=config.num_reserved_decode_tokens,
            prefix_cache=not config.disable_radix_cache,
            hash_seed=fingerprint_seed(self.fingerprint),
            # A page keeps the feature of only its last token, which its owner has moved past.
            share_tails=not (draft and draft.eagle),
            graph_sizes=tuple(mixed_sizes(limits.max_tokens)) if has_graphs else (),
        )
        self.scheduler = (
            SpeculativeScheduler(scheduling, speculation)
            if speculation.most_drafts
            else Scheduler(scheduling)
        )

    def _make_runner(
        self, decoder: Decoder, limits: KernelLimits, speculation: SpeculationConfig, draft: DraftFiles | None
    ) -> tuple[Runner, str]:
        """The runner, and its draft model's part of the fingerprint."""
        page_size, drafter, described = self.layout.page_size, None, "none"
        if not speculation.most_drafts:
            return Runner(decoder, limits, page_size, self.grammars), described
        sizes = RoundSizes(speculation.most_drafts, limits.max_sequences, limits.max_tokens)
        if draft:
            # cuDNN would take seconds more to plan, for a small share of a prompt's work.
            kernels = _kernels(
                replace(limits, prefill_attention="triton"), self.device, draft.spec, page_size
            )
            drafter, described = load_drafter(draft, decoder, kernels, sizes, limits.context_length)
        return SpeculativeRunner(decoder, limits, page_size, self.grammars, sizes, drafter), described

    def _allocate(self, pools: Pools, pages: int) -> dict[str, Region]:
        made = {
            name: allocate_pool(layout, pages, kind, self.device) for name, (layout, kind) in pools.items()
        }
        self.runner.attach(*(pool for pool, _ in made.values()))
        return {name: region for name, (_, region) in made.items()}

    @property
    def longest_request(self) -> int:
        return min(self.card.context_length, self.scheduler.pool.total * self.layout.page_size)

    def enter_thread(self) -> None:
        """Call on any thread that touches the device: torch keeps these settings for each thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self._cpu_threads:
            torch.set_num_threads(self._cpu_threads)

    def generate(self, jobs: Iterable[Job], cancelled: set[str] | None = None) -> Iterator[tuple[str, Delta]]:
        """Run jobs to their ends, yielding (job id, delta).

        The caller stops a job by adding its id to `cancelled`. Closing the iterator stops them all.
        """
        scheduler, live = self.scheduler, {job.id: self._sequence(job) for job in jobs}
        cancelled = set() if cancelled is None else cancelled
        launched: deque[Future[LaunchedStep]] = deque()
        for seq in live.values():
            scheduler.add(seq)
        try:
            while not scheduler.idle:
                while cancelled:
                    if stopped := live.pop(cancelled.pop(), None):
                        scheduler.remove(stopped)
                scheduler.admit(time.monotonic())
                if len(launched) < self.depth and (step := scheduler.plan()):
                    launched.append(self.launcher.submit(self.runner.launch, step))
                elif launched:
                    for seq in scheduler.apply(launched.popleft().result().result()):
                        yield seq.leg.request, _delta(seq)
        finally:
            for seq in live.values():
                scheduler.remove(seq)
            while launched:
                scheduler.apply(launched.popleft().result().result())

    def _sequence(self, job: Job) -> Sequence:
        seq = Sequence(Leg(b"", job.id, 0), list(job.prompt), len(job.prompt), job.sampling)
        if problem := unfit(seq, self.card.vocab_size, self.longest_request):
            raise ValueError(problem)
        if job.sampling.grammar:
            self.grammars.compile(job.sampling.grammar)
        return seq

    def _measure(self, pools: Pools) -> tuple[int, int]:
        """Bytes held between steps, and the bytes more that the largest step and the graphs take."""
        self._allocate(pools, 1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.device)
        self.runner.run_largest_step()
        peak = torch.cuda.max_memory_reserved(self.device)
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved(self.device)
        return held, (peak - held) * 5 // 4


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _delta(seq: Sequence) -> Delta:
    if seq.finish == "error":
        return Delta([], failure=Failure(400, seq.error))
    delta = Delta(seq.tokens[-seq.gained :], seq.logprobs[-seq.gained :] or None, finish=seq.finish)
    if seq.report is None:
        delta.prompt = seq.make_report()
    return delta
