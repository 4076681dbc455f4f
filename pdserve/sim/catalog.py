"""A worker's model for each layout: from a profile where there is one, and else from an estimate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from pdserve import __version__
from pdserve.common.config.engine import EngineConfig
from pdserve.common.errors import UsageError
from pdserve.common.layout import Shard
from pdserve.common.peers import MAX_RANKS
from pdserve.common.system.devices import gib
from pdserve.models.experts.sizes import check_layout
from pdserve.sim.config import Hardware, Parallel, PoolConfig
from pdserve.sim.estimate.calibration import work_of
from pdserve.sim.estimate.cards import MEASURED_CARD, GpuCard
from pdserve.sim.estimate.collectives import Collectives
from pdserve.sim.estimate.efficiency import load_calibration
from pdserve.sim.estimate.memory import GIB, GPU_FRACTION, working_bytes
from pdserve.sim.estimate.model import PlannedModel
from pdserve.sim.estimate.steps import ROWS, TOKENS, RankEstimate, curve
from pdserve.sim.estimate.work import RankWork
from pdserve.sim.parallel import shard_profile
from pdserve.sim.profile import Curve, Profile, StepModel, load_profile
from pdserve.sim.sources import Sources
from pdserve.sim.worker_model import DispatchCosts, DraftCosts, WorkerModel

STAGE_IMBALANCE = 1.05  # the slowest stage of a pipeline, beyond its share of the layers
ALL_TOKENS = [2**power for power in range(24)]


def engine_config(parallel: Parallel, gpus_per_host: int) -> EngineConfig:
    """A worker's own settings for this layout."""
    hosts = -(-parallel.gpus // gpus_per_host)
    if parallel.gpus > MAX_RANKS or parallel.gpus % hosts:
        raise UsageError(
            f"a worker cannot have {parallel.gpus} GPUs on hosts of {gpus_per_host}: give it equally many on "
            f"each host, and at most {MAX_RANKS} in all"
        )
    address = "first-host:1" if hosts > 1 else None
    return EngineConfig(**vars(parallel), nnodes=hosts, dist_init_addr=address)


def _plus(base: Curve, extra: Callable[[int], float]) -> Curve:
    return Curve(base.sizes, [ms + extra(size) for size, ms in zip(base.sizes, base.values, strict=True)])


@dataclass(frozen=True)
class _Rank:
    """What does not depend on the chunk size."""

    work: RankWork
    collectives: Collectives
    steps: StepModel
    dispatch: DispatchCosts | None
    estimate: RankEstimate


class Catalog:
    def __init__(self, sources: Sources, pool: PoolConfig) -> None:
        self.sources, self.pool = sources, pool
        self._calibration = load_calibration()
        self._front_end = load_profile(Hardware.profile)
        self._ranks: dict[Parallel, tuple[_Rank, DraftCosts | None]] = {}

    def worker(self, parallel: Parallel, chunk_tokens: int) -> WorkerModel:
        """Raises UsageError if no worker can have this layout, or if it does not fit memory."""
        sources = self.sources
        measured, one_gpu = sources.profiles.get(parallel), sources.profiles.get(Parallel())
        is_as_measured = not (sources.speculation.most_drafts or self.pool.mem_fraction_static)
        if measured and parallel.gpus == 1 and is_as_measured:
            return WorkerModel(measured)
        if one_gpu and sources.has_own_profiles and is_as_measured and not measured:
            is_plain = not (one_gpu.shape and one_gpu.shape.traits)
            if is_plain and parallel == Parallel(parallel.tp_size):
                if sources.model:
                    sources.model.spec.check_sizes(parallel.tp_size, 1)
                return WorkerModel(shard_profile(one_gpu, parallel.tp_size, sources.hardware), "scaled")
        if not (sources.model and sources.card):
            lacking = "--gpu, as a file if the card is not a known one" if sources.model else "--model-path"
            raise UsageError(f"these flags need more than the profile says: give {lacking}")
        return self._build(sources.model, sources.card, parallel, chunk_tokens, measured)

    def basis(self, workers: Iterable[WorkerModel]) -> tuple[list[str], list[str]]:
        """What was measured and what assumed, for an answer about these workers."""
        sources, hardware, measured, assumed = self.sources, self.sources.hardware, [], []
        for worker in workers:
            parallel, profile = worker.parallel, worker.profile
            of = f"of {parallel.name}" if parallel.gpus > 1 else "of one GPU"
            if worker.basis == "measured":
                rank = ", on one of its ranks," if parallel.gpus > 1 else ""
                measured.append(
                    f"the step times and memory {of}{rank} with {profile.model} on {profile.device}"
                )
            elif worker.basis == "scaled":
                measured.append(
                    f"the step times and memory of one GPU with {profile.model} on {profile.device}"
                )
                assumed.append(f"the step times {of}, scaled from those of one GPU")
            else:
                shapes = dict.fromkeys(each.shape for each in self._calibration.measurements)
                measured.append(f"our kernels' efficiency on an H100, with {', '.join(shapes)}")
                assumed.append(f"the step times and memory {of}, estimated from the model's config")
                assumed += self._unmeasured(parallel)
            if parallel.gpus > 1:
                assumed.append(
                    f"collectives of {hardware.collective_us:g} us and {hardware.collective_gbps:g} Gb/s"
                )
            if parallel.gpus > hardware.gpus_per_host:
                assumed.append(f"collectives between hosts of {hardware.network_collective_us:g} us")
            if parallel.pp_size > 1:
                assumed.append("that the slowest pipeline stage takes 5% more than its layers' share")
            if parallel.enable_two_batch_overlap:
                assumed.append("that two-batch overlap hides 90% of the shorter of arithmetic and dispatch")
            if parallel.ep_size > 1:
                assumed.append("that the busiest rank's experts get 15% more tokens than the mean")
            if parallel.dispatches and hardware.assume_deepep:
                assumed.append("DeepEP's traffic to experts, which pdserve does not reach")
            elif parallel.dispatches and not hardware.pads_dispatch:
                assumed.append("that NIXL's dispatch reaches the links' speed")
            if worker.drafts:
                assumed.append(f"the cost of drafts, and their acceptance of {sources.acceptance:g}")
        assumed.append(f"network links of {hardware.link_gbps:g} Gb/s and {hardware.link_latency_ms:g} ms")
        return list(dict.fromkeys(measured)), list(dict.fromkeys(assumed))

    def _unmeasured(self, parallel: Parallel) -> list[str]:
        card, work, found = self.sources.card, self._ranks[parallel][0].work, []
        if card and card != MEASURED_CARD:
            found.append(f"that the {card.name} reaches the same shares of its data sheet as the H100")
        if work.spec.indexer or work.spec.compressed:
            found.append("that sparse attention is as efficient as dense latent attention")
        unfitted = work.kernels.difference(*(work_of(e).kernels for e in self._calibration.measurements))
        found += [f"a rough efficiency for {kernel}" for kernel in sorted(unfitted)]
        if "4bit weights" in work.kernels - unfitted and work.spec.model_type != "gpt_oss":
            found.append("that all 4-bit weights are as fast as MXFP4 experts")
        return found

    def _build(
        self, model: PlannedModel, card: GpuCard, parallel: Parallel, chunk: int, measured: Profile | None
    ) -> WorkerModel:
        if parallel not in self._ranks:
            if parallel.pp_size >= len(model.spec.cuts):
                raise UsageError(f"this model cannot be cut into {parallel.pp_size} stages: lower --pp-size")
            config = engine_config(parallel, self.sources.hardware.gpus_per_host)
            if parallel.dispatches and self.sources.hardware.moe_a2a_backend == "nixl":
                config = replace(config, moe_a2a_backend="nixl")
            check_layout(model.spec, config)
            rank = self._rank(model, card, parallel, measured)
            self._ranks[parallel] = rank, self._drafts(rank, card)
        rank, drafts = self._ranks[parallel]
        pages = self._pages(rank, card, model.spec.max_positions if chunk == -1 else chunk, measured)
        cache = model.cache(parallel, self.pool.page_size, pages)
        if not cache.tokens:
            needed = f"has {gib(int(rank.work.weight_bytes))} of weights on each GPU"
            raise UsageError(
                f"{self.sources.name} as {parallel.name or 'one rank'} {needed}, which leaves no room for KV "
                f"on the {card.name}: give a worker more GPUs, or use --quantization fp8"
            )
        profile = measured or Profile(
            model=self.sources.name,
            device=card.name,
            software=f"pdserve {__version__}",
            context_length=model.spec.max_positions,
            pool_tokens=cache.tokens,
            kv_bytes_per_token=model.kv_bytes_per_token,
            parallel=parallel,
            request_ms=self._front_end.request_ms,
            prompt_token_us=self._front_end.prompt_token_us,
            steps=rank.steps,
        )
        profile = msgspec.structs.replace(profile, steps=rank.steps, cache=cache)
        stage = min(1.0, model.stage_share(parallel) * STAGE_IMBALANCE)
        return WorkerModel(profile, "measured" if measured else "estimated", rank.dispatch, drafts, stage)

    def _rank(
        self, model: PlannedModel, card: GpuCard, parallel: Parallel, measured: Profile | None
    ) -> _Rank:
        work = RankWork(model, parallel)
        estimate = RankEstimate(work, card, self._calibration.efficiency, self.sources.hardware.pads_dispatch)
        steps, network = (
            measured.steps if measured else estimate.steps(),
            Collectives(work, self.sources.hardware),
        )
        busiest = partial(estimate.experts, of_busiest_rank=True)
        if parallel.dispatches:
            dispatch = DispatchCosts(
                curve(ALL_TOKENS, estimate.experts),
                curve(ALL_TOKENS, busiest),
                curve(ROWS, network.of_decodes),
                curve((1, *TOKENS), network.of_chunks),
            )
            return _Rank(work, network, steps, dispatch, estimate)

        def imbalance(tokens: int) -> float:
            return busiest(tokens) - estimate.experts(tokens) if parallel.ep_size > 1 else 0.0

        steps = msgspec.structs.replace(
            steps,
            decode_ms=_plus(steps.decode_ms, lambda rows: network.of_decodes(rows) + imbalance(rows)),
            mixed_ms=_plus(steps.mixed_ms, lambda tokens: network.of_chunks(tokens) + imbalance(tokens)),
        )
        return _Rank(work, network, steps, None, estimate)

    def _drafts(self, target: _Rank, card: GpuCard) -> DraftCosts | None:
        config, draft, steps = self.sources.speculation, self.sources.draft, None
        if not config.most_drafts:
            return None
        if target.work.parallel.attn_dp_size > 1:  # as in the engine: sets cannot each choose for themselves
            config = replace(config, disable_adaptive_speculation=True)
        if draft:
            model, parallel = target.work.model, target.work.parallel
            if draft.mtp and draft.spec.experts:
                parallel = replace(parallel, pp_size=1)
            else:
                parallel = Parallel(parallel.attn_tp)
                draft.spec.check_sizes(parallel.tp_size, 1)
            served = replace(model, spec=draft.spec, quantization=model.quantization if draft.mtp else None)
            rank = self._rank(served, card, parallel, None)
            steps = rank.steps
            if rank.dispatch:
                steps = msgspec.structs.replace(
                    steps, decode_ms=_plus(steps.decode_ms, rank.collectives.of_decodes)
                )
        factors = [target.estimate.verifying_factor(1 + count) for count in range(config.most_drafts + 1)]
        return DraftCosts(config, self.sources.acceptance, factors, steps)

    def _pages(self, rank: _Rank, card: GpuCard, chunk: int, measured: Profile | None) -> int:
        model, parallel, pool = rank.work.model, rank.work.parallel, self.pool
        memory, fraction = card.memory_gib * GIB, pool.mem_fraction_static or GPU_FRACTION
        if measured:
            cache = WorkerModel(measured).cache(PoolConfig())
            room = cache.pages * cache.rank_page_bytes + (fraction - GPU_FRACTION) * memory
        else:
            tokens = chunk + pool.max_running_requests
            working = working_bytes(rank.work, tokens, rank.collectives.row_bytes)
            room = fraction * memory - rank.work.weight_bytes - working
        page_bytes = model.cache(parallel, pool.page_size, 0).rank_page_bytes
        if draft := self.sources.draft:
            ranks = parallel.tp_size if draft.mtp and draft.spec.experts else parallel.attn_tp
            room -= draft.weight_bytes(model.quantization, model.value_bytes) / ranks
            layout = draft.spec.kv_layout(pool.page_size, model.kv_value_bytes)
            page_bytes += layout.of(Shard(0, parallel.attn_tp)).page_bytes
        return max(0, int(room // page_bytes))
