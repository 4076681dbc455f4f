"""A loaded model with its KV pool, runner and scheduler."""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar, cast

import torch

from pdserve.cache.manager import CacheConfig
from pdserve.common.config.engine import EngineConfig, HostCacheConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.hashing import fingerprint_seed
from pdserve.common.layout import pool_tokens, stage_layers
from pdserve.common.system.memory import KV_REGION, Region
from pdserve.engine.determinism import check_same_bits, describe_arithmetic
from pdserve.engine.execution.adapters import AdapterPool, native_adapters, with_adapters
from pdserve.engine.execution.graphs import mixed_sizes
from pdserve.engine.execution.group_steps import GroupSteps
from pdserve.engine.execution.host_memory import HostPool, host_pages
from pdserve.engine.execution.images import EngineImages
from pdserve.engine.execution.launched import LaunchedStep
from pdserve.engine.execution.memory import Allocator, MemoryBudget, allocate_pool
from pdserve.engine.execution.runner import Runner
from pdserve.engine.plan import EnginePlan, Pools, choose_device, warn_of_unused_gpu
from pdserve.engine.sampling.grammar import Grammars
from pdserve.engine.sampling.masks import TokenMasks
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.engine.scheduling.draft_policy import ROUND_TOKENS, RoundSizes
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.speculation.loading import load_drafter
from pdserve.engine.step import MAX_STEPS_IN_FLIGHT, Step
from pdserve.engine.weights.live import LiveWeights
from pdserve.kernels.cpu import CpuKernels
from pdserve.kernels.deterministic_cpu import DeterministicCpuKernels
from pdserve.kernels.interface import KernelLimits, Kernels
from pdserve.kernels.vector_math import initialize_vector_math
from pdserve.models.adapters.tracing import TracingLoader
from pdserve.models.blocks import BuildContext
from pdserve.models.decoder import Decoder
from pdserve.models.experts.dispatch import ExpertDispatch
from pdserve.models.experts.stand_in import stand_in_groups
from pdserve.models.fallback.spec import FallbackSpec
from pdserve.models.group import Groups
from pdserve.models.interface import LanguageModel
from pdserve.models.loading.upload_ahead import first_load
from pdserve.models.loading.weights import Loader
from pdserve.models.pipeline import Stage
from pdserve.models.spec import ModelSpec

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class EngineSettings:
    model: ModelConfig
    engine: EngineConfig
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    host_cache: HostCacheConfig = field(default_factory=HostCacheConfig)


def _kernels(limits: KernelLimits, device: torch.device, spec: ModelSpec, page_size: int) -> Kernels:
    if device.type == "cpu":
        return DeterministicCpuKernels() if limits.is_deterministic else CpuKernels()
    from pdserve.kernels.cuda.backend import CudaKernels
    from pdserve.kernels.cuda.deterministic.backend import DeterministicCudaKernels

    for _, head_dim in spec.head_shapes:
        CudaKernels.check_supported(head_dim, page_size)
    if spec.latent:
        CudaKernels.check_latent(spec.latent.rank, spec.head_dim)
    if spec.indexer:
        CudaKernels.check_indexer(spec.indexer.heads, spec.indexer.head_dim, spec.head_dim)
    if limits.is_deterministic:
        return cast(Kernels, DeterministicCudaKernels(limits, device))
    return CudaKernels(limits, device)


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        ranks: Groups | None = None,
        before_launch: Callable[[Step], None] | None = None,
    ) -> None:
        """With several ranks, all build an engine at once, and the first passes each step to the others."""
        model, config, self.ranks = settings.model, settings.engine, ranks or Groups()
        if config.single_rank:
            self.ranks = stand_in_groups(config.topology)
        self.group = self.ranks.attention
        if config.enable_deterministic_inference:
            self.group = self.group.in_rank_order()
        if config.topology.ranks != self.ranks.world.shard.size:
            raise UsageError(
                "this runs on one GPU: leave --tp-size out, and give it to `pdserve up`, `worker`, "
                "`bench engine`, `simulate` or `plan`"
            )
        self._config, self._speculation = config, settings.speculation
        self._model = model
        self._lora = model if model.serves_adapters else None
        self.adapters: AdapterPool | None = None
        self._host_cache, self._before_launch = settings.host_cache, before_launch
        self.device = choose_device(config, self.ranks.place.local_rank)
        self._on_gpu = self.device.type == "cuda"
        if self.group.is_first_rank:
            warn_of_unused_gpu(config)
        self._plan = plan = EnginePlan(model, config, self._speculation, self.device)
        capturable = self.group.capturable and not isinstance(plan.files.spec, FallbackSpec)
        self._has_graphs = self._on_gpu and capturable and not config.disable_cuda_graph
        self.card, self.weight_bytes = plan.files.card, plan.weight_bytes
        self.layouts = {name: layout for name, (layout, _) in plan.pools.items()}  # of all ranks together
        self.layout, self.groups = self.layouts[KV_REGION].groups[0], plan.groups
        tapped = plan.draft.eagle.taps if plan.draft and plan.draft.eagle else ()
        layers = stage_layers(plan.files.spec.cuts, config.pp_size)[self.ranks.pipeline.shard.rank]
        self.stage = Stage(layers, self.ranks.pipeline, tapped)
        self.shard = self.stage.kv_shard(self.group.shard)  # this rank's part of every page
        self._state_pages = self.layouts[KV_REGION].of(self.shard).state_pages
        # N-gram drafts are better with the latest tokens, and on a CPU overlap gains too little in return.
        looks_up_on_cpu = self._speculation.speculative_algorithm == "NGRAM" and not self._on_gpu
        self.depth = 1 if config.disable_overlap_schedule or looks_up_on_cpu else MAX_STEPS_IN_FLIGHT
        self.depth += config.pp_size - 1
        self.weights = LiveWeights(
            model, config, plan.files.spec, self.device, self.ranks.world, self.enter_thread
        )
        self.images: EngineImages | None = None
        if vision := plan.files.vision:
            self.images = EngineImages(vision, model, plan, self.group, self.stage)
        elif self.card.why_no_images and self.group.is_first_rank and not model.language_model_only:
            log.warning("serving text only, because %s", self.card.why_no_images)
        self.grammars = Grammars(self.card)
        self.masks = TokenMasks(self.grammars)
        # cuDNN's plans and cuBLAS's handles belong to a thread, so one thread warms up and launches.
        self._launcher = ThreadPoolExecutor(1, "launch", self.enter_thread)
        # Earlier stages start a step while this one is still busy with the steps before it.
        self._announcer = ThreadPoolExecutor(1, "announce") if config.pp_size > 1 else None
        log.info("loading %s on %s", model.model_path, self.device)
        try:
            self.call(self._start)
        except torch.OutOfMemoryError:
            raise UsageError(
                f"{self.device} ran out of memory during start-up: lower --mem-fraction-static, "
                "--chunked-prefill-size or --max-running-requests, or free memory on the device"
            ) from None

    @property
    def longest_request(self) -> int:
        return min(self.card.context_length, self.scheduler.cache.total_tokens)

    def submit(self, step: Step) -> Future[LaunchedStep]:
        if self._before_launch and self._announcer:
            self._announcer.submit(self._before_launch, step)
        return self._launcher.submit(self._launch, step)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Run a function on the thread that launches steps, and wait for it."""
        return self._launcher.submit(function, *arguments).result()

    def enter_thread(self) -> None:
        """Call on any thread that touches the device: torch keeps these settings for each thread."""
        if self._on_gpu:
            torch.cuda.set_device(self.device)
        if self._config.cpu_threads:
            torch.set_num_threads(self._config.cpu_threads)

    def _launch(self, step: Step) -> LaunchedStep:
        if self._before_launch and not self._announcer:
            self._before_launch(step)
        return self.runner.launch(step)

    def _start(self) -> None:
        initialize_vector_math()
        budget = MemoryBudget(self.device, self._config)
        budget.check_weights(self.weight_bytes)
        others = self._reserved() if self._on_gpu else 0  # a process may have several engines
        decoder, weights = self._load()
        self.runner, drafter = self._make_runner(decoder)
        if self.card.embedding:
            self.runner.pooler.load(self.card.embedding, self._plan.files.dense)
        self.runner.adapters = self.adapters
        self.runner.images = self.images.runner if self.images else None
        self.fingerprint = self._plan.fingerprint(weights, drafter)
        own = {name: (layout.of(self.shard), kind) for name, (layout, kind) in self._plan.pools.items()}
        resident, working = self._measure(own) if self._on_gpu else (self.weight_bytes, 0)
        page_bytes = sum(layout.page_bytes for layout, _ in own.values())
        fitting = budget.pool_pages(
            self.groups.windows, self._state_pages, page_bytes, resident - others, working
        )
        pages = self.ranks.world.all_reduce_min(fitting, self.device)
        self.regions = self._allocate(own, pages, self.weights.allocate_pool)
        self.pool = self.runner.pools[0]
        log.info(
            "KV pool of %d tokens, %.2f GiB",
            pool_tokens(self.groups.windows, self.layout.page_size, pages, self._state_pages),
            pages * page_bytes / 2**30,
        )
        self.runner.warm_up(capture_graphs=self._has_graphs)
        if self._plan.limits.is_deterministic:
            check_same_bits(self.runner, self._plan.limits, self.layout.page_size, self._state_pages)
            arithmetic = describe_arithmetic(self._model, self._config, self.device, bool(self.images))
            self.fingerprint["deterministic inference"] = arithmetic
        self.host_pool = self._make_host_pool() if self._host_cache.enable_hierarchical_cache else None
        self.scheduler = self._make_scheduler(pages)

    def _load(self) -> tuple[LanguageModel, str]:
        """The model, and the checksum of its weights."""
        plan, spec = self._plan, self._plan.files.spec
        kernels = _kernels(plan.limits, self.device, spec, self.layout.page_size)
        if self._lora:
            kernels = with_adapters(kernels, self.device, self._lora.max_loras_per_batch, plan.limits)
        self.dispatch: ExpertDispatch | None = None
        if spec.experts and self._config.dispatch_flag:
            limits = plan.limits
            fixed = max(limits.max_sequences, ROUND_TOKENS if self._speculation.most_drafts else 0)
            self.dispatch = ExpertDispatch(
                self.ranks, self._config, spec.experts.routing, kernels.dispatch, limits.max_tokens, fixed
            )
        if isinstance(spec, FallbackSpec):  # these imports need the optional extra
            from pdserve.models.fallback.adapters import hook_linears
            from pdserve.models.fallback.loading import load_module
            from pdserve.models.fallback.model import TransformersModel
            from pdserve.models.fallback.updates import ModuleTensors, module_units

            module, checksum = load_module(spec, plan.files.weights, self.device, plan.precision.dtype)
            own = ModuleTensors(spec, plan.precision.dtype, module)
            loader = Loader(own, self.device, plan.precision, self.group.shard)
            context = BuildContext(spec, loader, kernels, self.group, self.card.context_length, 1)
            units = partial(module_units, module, loader)
            self.weights.load(units, context, plan.files.weights, stage=self.stage, reader=own.other)
            hooked = hook_linears(module, spec.body, kernels) if self._lora else []
            model = TransformersModel(module, spec, plan.groups, kernels, self.card.context_length)
            if self._lora:
                self.adapters = AdapterPool(self._lora, model, hooked, plan.limits.max_sequences)
            return model, checksum
        with first_load(plan.files.weights, self.device) as source:
            loader = (TracingLoader if self._lora else Loader)(
                source, self.device, plan.precision, self.group.shard
            )
            context = BuildContext(
                spec,
                loader,
                kernels,
                self.group,
                self.card.context_length,
                self._config.ep_size,
                self.dispatch,
            )
            build = partial(Decoder, context, plan.groups, self.stage)
            if self.images:
                decoder = self.images.load(build, context, self.weights)
            else:
                decoder = self.weights.load(build, context, plan.files.weights, stage=self.stage)
        if self._lora:
            self.adapters = native_adapters(self._lora, context, decoder, plan.limits.max_sequences)
        return decoder, self.stage.total(context.checksum(), self.device)

    def _make_runner(self, decoder: LanguageModel) -> tuple[Runner, str]:
        """The runner, and its draft model's part of the fingerprint."""
        limits, page_size, drafter, described = self._plan.limits, self.layout.page_size, None, "none"
        most_drafts = self._speculation.most_drafts
        sizes = RoundSizes(most_drafts, limits.max_sequences, limits.max_tokens) if most_drafts else None
        steps = GroupSteps(self.dispatch, self._config, sizes) if self.dispatch else None
        if sizes and self.stage.is_last and (draft := self._plan.draft):
            # cuDNN would take seconds more to plan, for a small share of a prompt's work.
            # Drafts need not be deterministic, since only those that equal the model's samples are kept.
            paged = replace(limits, prefill_attention="triton", is_deterministic=False)
            kernels = _kernels(paged, self.device, draft.spec, page_size)
            drafter, described = load_drafter(
                draft,
                decoder,
                kernels,
                sizes,
                limits.context_length,
                self._plan.precision.flag,
                self._config.ep_size,
                self.dispatch,
                self.weights,
            )
        return Runner(
            decoder, limits, page_size, self._state_pages, self.masks, sizes, drafter, steps
        ), described

    def _make_host_pool(self) -> HostPool:
        """Each rank keeps its own share of a page. The first on a host checks its memory for all."""
        pools, group = self.runner.pools, self.ranks.world
        wanted = sys.maxsize
        if not self.ranks.place.local_rank:
            wanted = host_pages(self._host_cache, pools, self.ranks.topology.ranks_per_host)
            # The host keeps every group's pages of a prompt, also those behind a window.
            log.info("host cache of %d tokens", wanted // len(self.groups.windows) * self.layout.page_size)
        return HostPool(pools, group.all_reduce_min(wanted, self.device), self.enter_thread)

    def _make_scheduler(self, pages: int) -> Scheduler:
        config, plan, running = self._config, self._plan, self._config.max_running_requests
        cache = CacheConfig(
            total_pages=pages,
            windows=self.groups.windows,
            resume_tokens=self.groups.resume_tokens,
            state_pages=self._state_pages,
            turn_ends=plan.files.turn_ends(),
            page_size=config.page_size,
            prefix_cache=not config.disable_radix_cache,
            hash_seed=fingerprint_seed(self.fingerprint),
            # A page stores a head's feature for its last token only, and decoding overwrites it.
            share_tails=not (plan.draft and plan.draft.is_head),
            host_pages=self.host_pool.pages if self.host_pool else 0,
            has_storage=bool(self._host_cache.hicache_storage_backend),
            eviction=config.radix_eviction_policy,
        )
        sizes = tuple(mixed_sizes(plan.limits.max_tokens)) if self._has_graphs and not self.dispatch else ()
        places = self._lora.max_loras_per_batch if self._lora else 0
        scheduling = SchedulerConfig(
            cache,
            plan.chunk_tokens,
            running,
            config.num_reserved_decode_tokens,
            sizes,
            places,
            config.pp_size,
            self.images.limits if self.images else None,
            self.runner.is_launch_bound,
        )
        speculation = self._speculation
        # An attention set cannot time a plain step while another runs rounds.
        if speculation.most_drafts and config.topology.attn_dp > 1:
            speculation = replace(speculation, disable_adaptive_speculation=True)
        drafts = DraftPlanner(speculation, plan.chunk_tokens, running) if speculation.most_drafts else None
        return Scheduler(scheduling, drafts, self.masks.is_ready)

    def _allocate(self, pools: Pools, pages: int, allocate: Allocator = allocate_pool) -> dict[str, Region]:
        tensors, regions = [], {}
        for name, (layout, kind) in pools.items():
            pool, regions[name] = allocate(layout.page_bytes, pages, kind, self.device)
            tensors.append(pool if name == KV_REGION else pool.view(layout.groups[0].shape(pages + 1)))
        self.runner.attach(*tensors)
        return regions

    def _measure(self, pools: Pools) -> tuple[int, int]:
        """The bytes resident between steps, and the extra bytes that the largest step and the graphs need."""
        self._allocate(pools, 1)
        self._reserved()
        torch.cuda.reset_peak_memory_stats(self.device)
        self.runner.run_largest_step()
        peak, resident = torch.cuda.max_memory_reserved(self.device), self._reserved()
        graphs = self.runner.largest_graph / self._plan.limits.max_tokens if self._has_graphs else 0
        reserve = self.runner.group_steps.reserve_bytes() if self.runner.group_steps else 0
        reserve += self.images.cache_bytes if self.images else 0
        return resident + self.weights.saved_bytes, int((peak - resident) * (1 + max(graphs, 0.25))) + reserve

    def _reserved(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device)
