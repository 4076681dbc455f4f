"""One seed's cluster, traffic and faults, and what must hold at the end."""

import heapq
import itertools
from collections import Counter
from random import Random

from msgspec.structs import replace

from pdserve.cache.manager import CacheConfig
from pdserve.common.adapters import with_adapter
from pdserve.common.config.handoff import HandoffConfig
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import Refused
from pdserve.common.hashing import extend_page_hashes, scoped_seed, snapshot_hash
from pdserve.common.layout import PoolLayout, StateLayout, request_pages
from pdserve.common.peers import Endpoint, WorkerInfo
from pdserve.common.request import Grammar, Job, Sampling
from pdserve.common.tenants import Tenant
from pdserve.engine.scheduling.draft_planner import DraftPlanner
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from tests.simulation.adapters import ADAPTERS
from tests.simulation.model import CRASHING, POISON, STOP_TOKENS, UNSATISFIABLE, VOCAB_SIZE, Expected, Whims
from tests.simulation.nodes import RouterNode, WorkerNode
from tests.simulation.tiers import FIRST_SEED, Store, check_fetches, converse

FAULTS_BEGIN, FAULTS_END = 0.7, 4.0
STORM = 50_000  # events in half a second
DRAIN_TIMEOUT = 120.0  # a worker's default
REST_TIMEOUT = 300.0  # simulated seconds for the cluster to come to rest


class Reply:
    """A client, which checks each piece as it comes."""

    def __init__(self, world, job, weights):
        self.world, self.job, self.expected = world, job, Expected(job, weights, world.windows[0])
        self.tokens = []

    def hear(self, delta):
        """Returns whether this is the ending."""
        expected, at = self.expected, len(self.tokens)
        self.tokens += delta.tokens
        assert self.tokens == expected.tokens[: len(self.tokens)], f"wrong tokens for {self.job}"
        if delta.tokens and self.job.sampling.logprobs is not None:
            assert delta.logprobs == expected.logprobs[at : len(self.tokens)], f"wrong logprobs: {self.job}"
        if delta.tokens and not at:
            assert delta.prompt.logprobs == expected.scores, f"wrong prompt scores for {self.job}"
        if delta.failure and "serve another model" in delta.failure.message:
            assert self.world.weights, f"{self.job.id} failed: {delta.failure}"
            self.world.note("client", f"{self.job.id} has lost its weights", "weights gone")
        elif delta.failure and delta.failure.status == 429:
            assert not self.tokens, f"{self.job.id} was shed in mid-reply"
            self.world.note("client", f"{self.job.id} is shed", "shed")
        elif delta.failure and delta.failure.status == 502:
            assert self.world.may_give_up, f"{self.job.id} failed: {delta.failure}"
            self.world.note("client", f"{self.job.id} is given up", "given up")
        elif delta.finish or delta.failure:
            ending = delta.finish or {400: "error", 500: "failed"}.get(delta.failure.status, delta.failure)
            assert (self.tokens, ending) == (expected.tokens, expected.ending), f"wrong ending: {delta}"
            self.world.note("client", f"{self.job.id} ends with {ending}", ending)
        return bool(delta.finish or delta.failure)


class World:
    worker_class, router_class = WorkerNode, RouterNode

    def __init__(self, seed):
        random = self.random = Random(seed)
        self.now = 0.0
        self.log = []
        self.seen = Counter()
        self._events = []
        self._numbers = itertools.count()
        self._messages_due = Counter()
        self._replies = []
        self._unstarted = 0
        self.algorithm = {0: "STANDALONE", 1: "EAGLE3"}.get(seed % 7)
        self.spans_hosts, self.stages = seed % 22 == 15, 3 if seed % 17 == 15 else 1
        self.has_slow_ranks = seed % 5 == 4 or self.spans_hosts
        # A draft model needs a group that keeps every page.
        kinds = [(None, 5), (None, 2, 2), (None, None, 11), (None, 3) if self.algorithm else (6,)]
        self.windows = kinds[seed // 3 % 4] if seed % 3 == 2 else (None,)
        self._has_tenants = seed % 8 == 3
        self.has_adapters = seed % 16 in (6, 11)
        self.first_copies_nothing = seed % 23 == 5
        self.fetches = seed >= FIRST_SEED
        self.store = Store(self) if self.fetches and random.random() < 0.5 else None

        # With cancels alone, or with drains too, no request may need a second attempt.
        self.weather = random.choice(["calm", "drains", "drains", *["storm"] * 7])
        stormy = self.weather == "storm"
        self.may_give_up = stormy and random.random() < 0.2
        retries = 1 if self.may_give_up else 1000 * stormy
        self.weights = 0  # those of the workers that start from now on
        upgrades = stormy and seed % 10 == 4
        has_crasher = self.weather == "calm" and seed % 3 == 0
        if has_crasher:
            self.weather, self.may_give_up, retries = "crasher", True, 3
        self.routing = RoutingConfig(
            max_queued_requests=random.choice([4, 100, 100]),
            max_retries=retries,
            worker_timeout=1.5,
            policy=random.choice(["cache_aware"] * 4 + ["power_of_two", "round_robin", "random"]),
            adaptive_without=random.choice(["", "short", "short,slack"]),
            max_deferral=random.choice([0.2, 2]),
            disable_peer_fetch=not self.fetches,
        )
        limits = random.choice([50, 400, 3000]), None, random.choice([5, 50, 200])
        self.slo = random.choice([SloConfig(), SloConfig(*limits)])
        self.handoff = HandoffConfig(
            grant_timeout=random.choice([0.05, 1, 3]), transfer_timeout=2, kv_fetch_timeout=0.3
        )
        self.loss, self.repeats, self.delays, self.write_trouble = (
            random.choice([0, 0.05, 0.3]) for _ in range(4)
        )
        self.step_seconds = random.choice([0.004, 0.02, 0.06])
        self.receivers_dial = random.random() < 0.15
        self._latency = random.choice([0.001, 0.01, 0.04])
        self._page_size = random.choice([1, 2, 4, 4, 8])
        self.layout = PoolLayout.opaque(self._page_size, len(self.windows))
        if seed % 6 == 1 or seed % 24 in (11, 17):  # the last two have windows as well
            state = StateLayout(1, 1, 1, 1, self._page_size // 2 + 1, 0, pending_tokens=0)
            self.layout = PoolLayout(self.layout.groups, state)
        self._one_machine = random.random() < 0.5
        self._prefixes = [random.choices(range(VOCAB_SIZE), k=100) for _ in range(2)]

        self.workers, self.by_name, self._by_address = [], {}, {}
        roles = ["prefill"] * random.randint(1, 2) + ["decode"] * random.randint(1, 2)
        for role in roles * (3 if has_crasher else 1) + ["colocated"] * (random.random() < 0.1):
            self._add_worker(*self._design_worker(role, one_sided=seed % 2 == 1))
        self.routers = [self.router_class(self) for _ in range(random.choice([1, 1, 2, 3]))]
        self._longest = max(node.core.info.longest_request for node in self.workers)
        last = random.choice([FAULTS_BEGIN + 0.3, FAULTS_BEGIN + 1, FAULTS_END - 0.5])
        arrivals = [random.uniform(FAULTS_BEGIN, last) for _ in range(random.randint(4, 24))]
        for number, when in enumerate(arrivals):
            self._unstarted += 1
            self.at(when, self._arrive, f"job{number}")
        for _ in range(0 if self.weather in ("calm", "crasher") else random.randint(1, 6)):
            soon = min(0.49, random.expovariate(0.2 / (self.step_seconds + self._latency)))
            self.at(random.choice(arrivals) + soon, self._fault if stormy else self._drain)
        for _ in range(random.choice([0, 0, 1, 4])):
            self.at(random.choice(arrivals) + random.uniform(-0.1, 0.3), self._change_role)
        for number, prefix in enumerate(self._prefixes if self.fetches else ()):
            self._unstarted += 1
            self.at(FAULTS_BEGIN, converse, self, f"talk{number}", prefix[: random.randint(8, 40)], 8)
        if upgrades:
            self.at(random.choice(arrivals), self._upgrade)
        if has_crasher:
            self._unstarted += 1
            self.at(random.choice(arrivals), self._start_crasher)

    def run(self):
        self._run_until(lambda: self.now > FAULTS_END and self._at_rest())
        self._unstarted += 1
        whole_pool = self.random.choices(range(VOCAB_SIZE), k=self._longest - 2)
        self.may_give_up = False
        self._start([Job("whole", whole_pool, Sampling(2))], persist=True)
        self._run_until(self._at_rest)
        self._check_books()
        return self

    # Time and the network

    def at(self, when, call, *arguments):
        heapq.heappush(self._events, (when, next(self._numbers), call, arguments))

    def after(self, seconds, call, *arguments):
        self.at(self.now + seconds, call, *arguments)

    def new_name(self, kind):
        return f"{kind}{next(self._numbers)}"

    def note(self, who, text, kind=None):
        self.log.append(f"{self.now:8.3f} {who}: {text}")
        self.seen[kind] += 1

    def unlucky(self, chance):
        return self.weather == "storm" and self.now < FAULTS_END and self.random.random() < chance

    def latency(self):
        return self._latency * self.random.uniform(0.1, 20 if self.unlucky(self.delays / 4) else 1)

    def post(self, sender, address, data):
        """Between workers, where a message may be lost, repeated or overtaken."""
        due = self._messages_due[sender, address] = max(
            self._messages_due[sender, address], self.now + self.latency()
        )
        if not self.unlucky(self.loss):
            self.at(due + self.unlucky(self.delays) * self.random.uniform(0, 1), self._deliver, address, data)
        if self.unlucky(self.repeats):
            self.at(due + self.random.expovariate(2), self._deliver, address, data)

    def _deliver(self, address, data):
        node = self._by_address[address]
        node.do(node.receive, None, data)

    def _run_until(self, condition):
        deadline = self.now + REST_TIMEOUT
        while not condition():
            assert self.now < deadline, f"no progress: {self._unrest()}"
            pause, first = self.now + 0.5, next(self._numbers)
            while self._events[0][0] < pause:
                self.now, number, call, arguments = heapq.heappop(self._events)
                assert number - first < STORM, "messages breed"
                call(*arguments)
            self.now = pause
            for node in [node for node in self.workers if node.never_settles and self.now > FAULTS_END]:
                node.core.drain()  # as an operator would
                # Its requests may be waiting for the very pages that only its exit frees.
                if self.now > deadline - REST_TIMEOUT + DRAIN_TIMEOUT:
                    self.replace(node)

    # Workers and faults

    def _design_worker(self, role, one_sided):
        random, size = self.random, self._page_size
        tokens = random.choice([16, 24, 40, 100])
        states = self.layout.state_pages
        pages = max(-(-tokens // size), request_pages(self.windows, size, tokens, states))
        limits = random.choice([3, 8, 16, 100]), random.choice([1, 3, 8, 8]), random.choice([0, 0, 4])
        kinds = {"windows": self.windows, "state_pages": states}
        snapshots = {"turn_ends": STOP_TOKENS, "reply_snapshot_tokens": 3}
        snapshots["resume_tokens"] = (
            7 if len(self.windows) > 1 and self.windows[0] is None and pages % 2 else 0
        )
        if self.fetches:
            snapshots |= {"has_storage": bool(self.store), "eviction": random.choice(["lru", "lfu"])}
        cache = CacheConfig(pages, size, random.random() < 0.85, **kinds, **snapshots)
        config = SchedulerConfig(cache, *limits)
        address, endpoints = self.new_name("address"), (Endpoint("fake", b"", one_sided),)
        machine = "here" if self._one_machine else address
        info = WorkerInfo("", address, role, 0, machine, {}, 64, size, pages, config.max_running, endpoints)
        info = replace(info, **kinds, has_resume_points=cache.resume_group is not None)
        return info, config, random.choice([1, 2, 2, 2]), random.choice([0, 2, 3 * pages])

    def make_scheduler(self, config, has_mask):
        drafts = None
        if self.algorithm:
            speculation = SpeculationConfig(self.algorithm, "a drafter")
            drafts = DraftPlanner(speculation, config.chunk_tokens, config.max_running)
            drafts.policy = Whims(self.random.random(), plain=self.random.choice([0, 0.4, 0.8]))
            if config.max_running > 3:  # as under an ITL limit, a small model catches up in parts
                drafts.times.catch_up_tokens = lambda load, width: 4
        return Scheduler(config, drafts, has_mask)

    def _add_worker(self, info, *design):
        node = self.worker_class(self, info, *design)
        self.workers = [other for other in self.workers if other.alive] + [node]
        self.by_name[node.name] = self._by_address[info.address] = node

    def replace(self, node, cleanly=False):
        """End a worker, and start its successor a little later."""
        if not node.alive:
            return
        self.note(node.name, "exits" if cleanly else "is killed", "exit" if cleanly else "kill")
        outlives = 0  # seconds for which a rank on another host, frozen or cut off, outlives its leader
        if self.spans_hosts and not cleanly:
            outlives = self.random.choice([0, 12])
            if node.frozen_at is None and self.random.random() < 0.5:  # the leader has given that rank up
                node.driver.say_goodbye()
        node.alive, node.died_at = False, self.now + outlives
        for session in node.sessions.values():
            session.close(after_last_frames=cleanly)
        info = node.core.info
        # A peer learns of an exit from its own kernel, from a goodbye or from the successor.
        if (self._one_machine or self.weather == "drains") and self.random.random() < 0.5:
            info = replace(info, address=self.new_name("address"))
        self._unstarted += 1
        design = info, node.core.scheduler.config, node.depth, len(node.host_memory)
        self.after(outlives + self.random.uniform(0, 1.5), self._restart, *design)

    def _restart(self, *design):
        self._unstarted -= 1
        self._add_worker(*design)

    def _upgrade(self):
        """Workers are killed one after another. Their successors have other weights."""
        self.weights += 1
        for node in self.workers:
            self.after(self.random.expovariate(2), self.replace, node)

    def _start_crasher(self):
        sampling = Sampling(6, top_k=CRASHING)
        prompts = (self.random.choices(range(VOCAB_SIZE), k=9) for _ in range(8))
        self._start([Job(f"crasher.{n}", each, replace(sampling, seed=n)) for n, each in enumerate(prompts)])

    def _drain(self):
        node = self.random.choice(self.workers)
        node.do(node.core.drain)

    def _change_role(self):
        router, role = self.random.choice(self.routers), self.random.choice(["prefill", "decode", None])
        if ready := router.dispatcher.membership.ready:
            router.do(router.dispatcher.membership.set_role, self.random.choice(ready), role)

    def _fault(self):
        random = self.random
        worker, router = random.choice(self.workers), random.choice(self.routers)
        session = router.sessions.get(worker.name)
        seconds = random.choice([0.3, 1.6, 2.5, 7])
        kind = random.choice(["kill", "freeze", "drain"] * 3 + ["stick", "break", "flush", "doze", "crash"])
        self.note("fault", f"{kind} {worker.name} {router.name} {seconds}")
        if kind == "kill":
            self.replace(worker)
        elif kind == "freeze":
            worker.freeze(seconds)
        elif kind == "drain":
            self._drain()
        elif kind == "stick":
            worker.stuck_until = max(worker.stuck_until, self.now + seconds)
        elif kind == "break" and session:
            session.close()
        elif kind == "flush":
            worker.do(worker.core.scheduler.cache.flush)
        elif kind == "doze":
            router.freeze(seconds)
        elif kind == "crash":
            router.alive = False
            self.routers[self.routers.index(router)] = self.router_class(self)

    # Clients

    def _design_jobs(self, name, samples):
        random = self.random
        size = random.choice([random.randint(2, 16), random.randint(2, self._longest), self._longest])
        length = random.randint(1, size - 1)
        shared = random.choice([0, length, random.randint(0, length)])
        prompt = random.choice(self._prefixes)[:shared] + random.choices(range(VOCAB_SIZE), k=length - shared)
        if sum(prompt) % 33 == 0:
            prompt[sum(prompt) % length] = POISON
        sampling = Sampling(
            max_tokens=random.choice([size - length] * 4 + [1, min(2, size - length)]),
            top_k=UNSATISFIABLE * (random.random() < 0.04),
            stop_token_ids=random.choice([frozenset(), STOP_TOKENS]),
            logprobs=random.choice([None, 0]),
            score_prompt_from=random.randint(1, length) if random.random() < 0.2 else None,
            priority=random.choice([0, 0, 0, 1]),
            has_siblings=samples > 1,
            grammar=Grammar("regex", "slow") if random.random() < 0.1 else None,
        )
        tenant = None
        if self._has_tenants:
            tenant = Tenant(name=f"tenant{size % 3}", share=1 + size % 3)
            sampling = replace(sampling, cache_scope=b"s" * (size % 3))
        if self.has_adapters:
            sampling = with_adapter(sampling, random.choice([b"", *ADAPTERS]))
        return [Job(f"{name}.{n}", prompt, replace(sampling, seed=n), tenant=tenant) for n in range(samples)]

    def _arrive(self, name):
        self._start(self._design_jobs(name, self.random.choice([1, 1, 1, 1, 3])))

    def _start(self, jobs, persist=False, router=None):
        router = router or self.random.choice(self.routers)
        if router.frozen_at is not None:
            return self.after(0.5, self._start, jobs, persist)
        try:
            router.dispatcher.start(jobs, router.now)
        except Refused as refused:
            self.note("client", f"{jobs[0].id} is refused: {refused.message}", refused.status)
            if persist:
                return self.after(0.5, self._start, jobs, persist)
            jobs = []
        self._unstarted -= 1
        for job in jobs:
            self.note("client", f"{job.id} starts on {router.name}: {len(job.prompt)}, {job.sampling}")
            router.replies[job.id] = reply = self.make_reply(router, job)
            self._replies.append(reply)
            if not persist and self.random.random() < 0.25:
                delay = self.random.expovariate(0.2 / (self.step_seconds + self._latency))
                self.after(delay, router.do, self._cancel, router, reply)
        router.proceed()

    def make_reply(self, router, job):
        return Reply(self, job, int(router.dispatcher.membership.ready[0].info.fingerprint["weights"]))

    def cancel_one_of(self, node):
        held = {node.core.attempt_of(seq).id.request for seq in node.core.scheduler.running} - {"whole"}
        replies = [
            (router, router.replies[name])
            for router in self.routers
            for name in sorted(held & router.replies.keys())
        ]
        if replies:
            router, reply = self.random.choice(replies)
            router.do(self._cancel, router, reply)

    def _cancel(self, router, reply):
        job_id = reply.job.id
        if router.replies.get(job_id) is not reply:
            return
        for node in self.workers:
            for attempt in node.core.attempts:
                seq = attempt.seq
                self.seen[f"cancel {seq.state.name}"] += attempt.id.request == job_id
                is_loading = seq.state.name == "RECEIVING" and not seq.incoming
                self.seen["cancel loading"] += is_loading and attempt.id.request == job_id
        self.note("client", f"{job_id} is cancelled")
        self.seen["cancel withheld"] += router.dispatcher.requests[job_id].reply == "withheld"
        del router.replies[job_id]
        router.dispatcher.cancel(job_id)
        if self.random.random() < 0.5:  # the id is free again at once, for quite another request
            self._unstarted += 1
            self._start([replace(self._design_jobs("", 1)[0], id=job_id)], router=router)

    # What must hold

    def _unrest(self):
        unrest = [f"{self._unstarted} things to start"] * bool(self._unstarted)
        for router in self.routers:
            unrest += [f"{job_id} is open on {router.name}" for job_id in router.replies]
            if router.frozen_at is not None or len(router.dispatcher.membership.ready) != len(self.workers):
                unrest.append(f"{router.name} does not see every worker ready")
        for node in self.workers:
            core, pages = node.core, node.core.scheduler.cache.counts()
            if (
                node.frozen_at is not None
                or core.draining
                or core.readiness.problem
                or core.attempts
                or pages.used
                or pages.quarantined
            ):
                held = [
                    (a.id.request, a.seq.state.name, a.seq.computed, len(a.seq.tokens)) for a in core.attempts
                ]
                unrest.append(f"{node.name} has {pages} and {held}; draining is {core.draining}")
            # A gate with no pages pins none while it closes, so the counts above miss it.
            if node.ranks_busy_until >= self.now:
                unrest.append(f"{node.name} has a rank that has yet to obey")
        return unrest

    def _at_rest(self):
        return not self._unrest()

    def _check_books(self):
        assert self.seen["crashed"] <= self.routing.max_retries + 1, "one request crashed too many workers"
        if self.weather in ("calm", "drains"):
            assert not self.seen["failover"], "a request was computed again though nothing failed"
        for router in self.routers:
            self._check_router(router)
        for node in self.workers:
            core, scheduler = node.core, node.core.scheduler
            scheduler.cache.check()
            assert len(scheduler._free_slots) == scheduler.config.max_running
            assert not (core.exporter._by_key or core.importer._by_key)
            assert len(node.gate._permits) == 1
            self.seen["preemption"] += scheduler.counters.preemptions
            self.seen["loaded"] += scheduler.counters.host_pages_loaded
            self.seen["paced"] += scheduler.counters.steps_paced
            host = scheduler.cache._host
            assert sorted([*host._free, *host.cached.values()]) == list(range(host.total))
            self.seen["accepted draft"] += scheduler.counters.draft_tokens_accepted
            self.seen["bytes"] += scheduler.counters.kv_bytes_received
        check_fetches(self, self._replies)
        self._run_until(self._indexes_are_right)
        for reply in self._replies:
            self._check_caches(reply)

    def _check_router(self, router):
        dispatcher = router.dispatcher
        assert not (dispatcher.requests or dispatcher.queue or dispatcher.unanswered)
        assert not (dispatcher._replies._withholding or any(dispatcher.open_by_tenant.values()))
        self.seen.update(request.urgency.name for request in router.ended)
        self.seen.update(request.placed_by for request in router.ended)
        for worker in dispatcher.membership.workers.values():
            assert (worker.requests, worker.prompt_tokens, worker.decode_tokens) == (set(), 0, 0)
            assert not (worker.decodes or worker.backlog._urgent or worker.backlog._deferred)
            assert not worker.last_attempts

    def _indexes_are_right(self):
        """Whatever was lost on the way, every router comes to know every cache."""
        for node in self.workers if self.routing.policy == "cache_aware" else ():
            cache = node.core.scheduler.cache
            keys, marks = set(itertools.chain(*cache.keys)), cache.config.resume_group
            cached = {key for key in keys if isinstance(key, bytes)}
            cached |= {snapshot_hash(page) for group, page in keys - cached if group == marks}
            if any(
                router.dispatcher.membership.workers[node.name].index._keys != cached
                for router in self.routers
            ):
                return False
        return True

    def _check_caches(self, reply):
        size, tokens = self._page_size, reply.job.prompt + reply.expected.tokens
        for node in (each for each in self.workers if each.device.weights == reply.expected.weights):
            hashes = []
            seed = scoped_seed(node.core.scheduler.cache.hash_seed, reply.job.sampling.cache_scope)
            extend_page_hashes(hashes, seed, tokens, size)
            for (index, each), group in itertools.product(
                enumerate(hashes), node.core.scheduler.cache._groups
            ):
                if page := node.core.scheduler.cache._pool.find(group.key(each)):
                    right = [cell + group.number for cell in reply.expected.kv[index * size :][:size]]
                    assert node.device.page(page) == right, f"wrong KV in the cache of {node.name}"
            cache = node.core.scheduler.cache
            for index, each in enumerate(hashes) if cache._states else ():
                if all(pages := [cache._pool.find(key) for key in cache._states.keys(each)]):
                    state = [node.device.memory[cell] for cell in node.device.state_cells(pages)]
                    last = reply.expected.kv[(index + 1) * size - 1]
                    assert state == [last + n for n in range(len(state))], f"a wrong snapshot on {node.name}"
