"""A router's dispatcher and its workers' cores, joined by links of given bandwidth and latency."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from pdserve.cache.host_tier import HostCopy
from pdserve.cache.manager import CacheConfig
from pdserve.common.card import ModelCard
from pdserve.common.config.engine import HostCacheConfig, check_chunk_size
from pdserve.common.config.handoff import HandoffConfig
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.errors import UsageError
from pdserve.common.hashing import fingerprint_seed
from pdserve.common.messages import Frame, Status, ToWorker
from pdserve.common.peers import Endpoint, Role, WorkerInfo
from pdserve.common.request import Delta, Job, Timings
from pdserve.common.system.memory import KV_REGION
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.handoff.outbox import Write
from pdserve.router.dispatch.dispatcher import Dispatcher
from pdserve.router.dispatch.driver import RouterDriver
from pdserve.router.dispatch.outbox import Note
from pdserve.router.dispatch.requests import RoutedRequest
from pdserve.sim.config import Hardware, Layout, PoolConfig
from pdserve.sim.profile import CacheShape, Profile
from pdserve.sim.shared_device import SharedDevice
from pdserve.sim.storage import SimulatedStorage, SimulatedStore
from pdserve.sim.timeline import MILLISECOND, SECOND, Timeline
from pdserve.sim.worker import OpenGates, SimulatedWorker
from pdserve.sim.worker_model import WorkerModel
from pdserve.worker.core import WorkerCore

SESSION = b"router"
TICK = SECOND // 4  # ticks only drive pings and time-outs
LINK_TIMEOUT = 120 * SECOND
ENDPOINT = Endpoint("simulated", b"", one_sided=True, rdma=True)

# Gets a job's delta and timings, when the delta reached the router, and whether it covers a jump's steps.
Listener = Callable[[str, Delta, Timings, int, bool], None]


@dataclass(frozen=True)
class ClusterSpec:
    """Everything about a simulated cluster but its layout."""

    profile: Profile
    hardware: Hardware = field(default_factory=Hardware)
    pool: PoolConfig = field(default_factory=PoolConfig)
    routing: RoutingConfig = field(default_factory=RoutingConfig)
    handoff: HandoffConfig = field(default_factory=HandoffConfig)
    jump: bool = True  # over uneventful decode steps; the records are the same either way
    host: HostCacheConfig = field(default_factory=HostCacheConfig)
    models: Mapping[Role, WorkerModel] = field(default_factory=dict)  # other pools follow `profile` alone

    def __post_init__(self) -> None:
        self.host.check(self.pool.disable_radix_cache)

    def model(self, role: Role) -> WorkerModel:
        return self.models.get(role) or WorkerModel(self.profile)

    @property
    def link_bytes_per_s(self) -> float:
        return self.hardware.link_gbps * 1e9 / 8


class Cluster:
    """A router sees each attention set as a worker, so `layout` counts sets."""

    def __init__(
        self, setup: ClusterSpec, layout: Layout, slo: SloConfig, timeline: Timeline, listener: Listener
    ) -> None:
        check_chunk_size(layout.chunked_prefill_size)
        self.dispatcher = Dispatcher("router", setup.routing, slo)
        self._driver = RouterDriver(self.dispatcher, self)
        self._decisions = Counter[str]()
        self._jump_arrived: int | None = None  # while the output of a jump is being delivered
        self._setup, self._timeline, self._listener = setup, timeline, listener
        self._latency = round(setup.hardware.link_latency_ms * MILLISECOND)
        self.workers: dict[str, SimulatedWorker] = {}  # a worker's id is its address too
        self._caches: dict[SimulatedWorker, CacheShape] = {}
        capacity = setup.host.storage_capacity  # an unknown one is taken to be enough
        self._store = SimulatedStore(capacity, setup.hardware.storage_gbps * 1e9 / 8, timeline)
        for role, count in layout.pools.items():
            if count:
                self._add_pool(role, count, layout.chunked_prefill_size)
        self._listing = {name: worker.core.info for name, worker in self.workers.items()}
        self._tick()
        timeline.run(until=lambda: self._is_linked() or timeline.now > LINK_TIMEOUT)
        if timeline.now > LINK_TIMEOUT:
            raise UsageError("the workers could not verify their links in time: raise --link-gbps")
        for worker in self.workers.values():
            worker.link_busy = 0

    def start(self, job: Job) -> None:
        """Raises Refused, as a router does."""
        self.dispatcher.start([job], self._now)
        self._driver.flush()

    @property
    def decisions(self) -> dict[str, int]:
        self._driver.flush_records()
        return dict(self._decisions)

    @property
    def _now(self) -> float:
        return self._timeline.now / SECOND

    def _add_pool(self, role: Role, sets: int, chunk_tokens: int) -> None:
        model, has_storage = self._setup.model(role), bool(self._setup.host.hicache_storage_backend)
        shape, size = model.cache(self._setup.pool), model.parallel.attn_dp_size
        for first in range(0, sets, size):
            numbers, device = range(first, min(first + size, sets)), None
            if model.dispatch or model.parallel.pp_size > 1:
                device = SharedDevice(model, self._timeline, len(self.workers))
            for number in numbers:
                storage = SimulatedStorage(self._store, shape) if has_storage else None
                core = self._core(f"{role}-{number}", role, model, shape, chunk_tokens, storage)
                if size > 1:
                    core.info = replace(core.info, group=f"{role}-{first}", group_size=len(numbers))
                rank = len(self.workers) + 1
                worker = SimulatedWorker(core, model, self._timeline, rank, self, self._setup.jump, device)
                self.workers[core.info.id], self._caches[worker] = worker, shape
                if storage:
                    storage.deliver = worker.deliver

    def _core(
        self,
        name: str,
        role: Role,
        model: WorkerModel,
        shape: CacheShape,
        chunk_tokens: int,
        storage: SimulatedStorage | None,
    ) -> WorkerCore:
        setup, profile, pool = self._setup, model.profile, self._setup.pool
        steps, running = profile.steps, pool.max_running_requests
        chunk_tokens = profile.context_length if chunk_tokens == -1 else chunk_tokens
        info = WorkerInfo(
            id=name,
            address=name,
            role=role,
            pid=0,
            machine=name,
            fingerprint={},
            context_length=profile.context_length,
            page_size=pool.page_size,
            total_pages=shape.pages,
            windows=shape.windows,
            state_pages=shape.layout.state_pages,
            has_resume_points=bool(shape.resume_tokens) and any(shape.windows),
            max_running=running,
            endpoints=(ENDPOINT,),
        )
        card = ModelCard(
            name=profile.model,
            model_path=profile.model,
            tokenizer_path=None,
            model_type="simulated",
            architectures=[],
            vocab_size=1 << 31,
            context_length=profile.context_length,
            eos_token_ids=[],
            sampling_defaults={},
            tokenizer_json=None,
            chat_templates={},
            special_tokens={},
        )
        cache = CacheConfig(
            total_pages=shape.pages,
            windows=shape.windows,
            state_pages=shape.layout.state_pages,
            page_size=pool.page_size,
            resume_tokens=shape.resume_tokens,
            prefix_cache=not pool.disable_radix_cache,
            hash_seed=fingerprint_seed(info.fingerprint),
            has_storage=storage is not None,
            eviction=pool.radix_eviction_policy,
            host_pages=setup.host.pages(shape.rank_page_bytes, shape.pages)
            if setup.host.enable_hierarchical_cache
            else 0,
        )
        config = SchedulerConfig(
            cache,
            chunk_tokens=chunk_tokens,
            max_running=running,
            reserved_tokens=pool.num_reserved_decode_tokens,
            graph_sizes=tuple(size for size in steps.mixed_ms.sizes if size <= steps.graph_tokens),
            stages=model.parallel.pp_size,
            is_launch_bound=steps.launch_ms > steps.mixed_ms.at(steps.graph_tokens),
        )
        drafts = DraftPlanner(model.drafts.config, chunk_tokens, running) if model.drafts else None
        scheduler = Scheduler(config, drafts)
        return WorkerCore(
            info, card, scheduler, OpenGates(), {KV_REGION: shape.layout}, setup.handoff, storage
        )

    def _is_linked(self) -> bool:
        ready = self.dispatcher.membership.ready
        return len(ready) == len(self.workers) and all(
            source.reaches(target)
            for source in ready
            if source.info.role == "prefill"
            for target in ready
            if target.info.role == "decode"
        )

    def _tick(self) -> None:
        for worker in self.workers.values():
            worker.tick()
        self._driver.tick(self._listing, self._now)
        self._timeline.at(self._timeline.now + TICK, self._tick)

    # The router driver's platform

    def connect(self, info: WorkerInfo) -> None:
        pass

    def disconnect(self, worker_id: str) -> None:
        pass

    def send(self, messages: list[tuple[str, ToWorker]]) -> None:
        for worker_id, message in messages:
            self.to_worker(worker_id, SESSION, message)

    def deliver(self, job_id: str, delta: Delta, timings: Timings) -> None:
        arrived = self._jump_arrived
        self._listener(job_id, delta, timings, arrived or self._timeline.now, arrived is not None)

    def call_at(self, when: float, callback: Callable[[], None]) -> None:
        self._timeline.at(max(round(when * SECOND), self._timeline.now), callback)

    def record(self, ended: list[RoutedRequest], itls: list[float], notes: list[Note]) -> None:
        self._decisions.update(request.placed_by or "unplaced" for request in ended)
        self._decisions.update("deferred" for request in ended if request.urgency)
        self._decisions.update(f"role_{note.reason}" for note in notes if note.reason)

    # The workers' fabric

    def to_worker(self, worker_id: str, session: bytes, message: ToWorker) -> None:
        worker, arrival = self.workers[worker_id], self._timeline.now + self._latency
        self._timeline.at(arrival, worker.deliver, worker.core.handle, session, message, arrival / SECOND)

    def to_router(self, worker_id: str, message: Frame | Status, jumped_at: int | None) -> None:
        self._timeline.at(self._timeline.now + self._latency, self._receive, worker_id, message, jumped_at)

    def _receive(self, worker_id: str, message: Frame | Status, jumped_at: int | None) -> None:
        self.dispatcher.handle(worker_id, message, self._now)
        self._jump_arrived = None if jumped_at is None else jumped_at + self._latency
        self._driver.flush()
        self._jump_arrived = None

    def copy(self, worker: SimulatedWorker, order: HostCopy) -> None:
        """Copies take turns in each direction, and do not slow steps down."""
        size = len(order.pairs) * self._caches[worker].rank_page_bytes
        seconds = size / (self._setup.hardware.host_link_gbps * 1e9 / 8)
        now, duration = self._timeline.now, round(seconds * SECOND)
        if order.to_host:
            end = worker.saves_until = max(now, worker.saves_until) + duration
        else:
            end = worker.loads_until = max(now, worker.loads_until) + duration
        self._timeline.at(end, worker.deliver, order.report, seconds)

    def write(self, sender: SimulatedWorker, write: Write) -> None:
        """Writes take turns on the sender's link and on the receiver's, and are acknowledged."""
        receiver = self.workers[write.route.peer.id]
        share = max(self._caches[each].rank_share for each in (sender, receiver))  # each GPU has a link
        duration = round(write.size * share / self._setup.link_bytes_per_s * SECOND)
        start = max(self._timeline.now, sender.sends_until)
        sender.sends_until = start + duration
        receiver.receives_until = max(start, receiver.receives_until) + duration
        sender.link_busy += duration
        receiver.link_busy += duration
        self._timeline.at(
            receiver.receives_until + 2 * self._latency, sender.deliver, write.report, None, True
        )
