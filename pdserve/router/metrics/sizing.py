"""How many workers each pool needs, and which of them holds the cluster back.

Loads come from the workers' reports. They predict, and can be wrong, so the SLOs have the last word: a pool
that makes too many requests miss them counts as full.
"""

import math
from collections import Counter
from collections.abc import Collection
from statistics import fmean

from msgspec import Struct

from pdserve.common.peers import Role
from pdserve.router.metrics.departures import Death
from pdserve.router.metrics.pools import PoolMeter, Utilisation
from pdserve.router.metrics.tally import SLICE_SECONDS, Tally
from pdserve.router.workers.state import Worker

TARGET_LOAD = 0.7  # queues grow steeply above this
TOLERATED_MISSES = 0.1  # the share of requests
MIN_MISSES = 3  # fewer may be chance
LONE_BATCH = 1.5  # a worker with fewer requests than this would be no faster if it had help
MUCH_OVERFLOW = 0.3  # of the decode workers' time, spent on prompts that the prefill pool had no time for
ROLES: tuple[Role, ...] = ("prefill", "decode", "colocated")
NAMES = {"prefill": "prefill", "decode": "decode", "colocated": "co-located"}
LATE_STARTS = ("queue", "prefill", "refused")
SYMPTOMS = {
    "queue": "missed the TTFT limit while they queued",
    "prefill": "missed the TTFT limit",
    "refused": "were refused",
    "decode": "got their tokens too slowly",
    "transfer": "waited too long for their hand-off",
}


class PoolSize(Struct):
    role: Role
    ready: int
    load: float  # in workers: 1.5 is one full worker and one half full
    needed: int


class Sizing:
    """`recent` has the router's counts over the same window as the meter's reports."""

    def __init__(
        self, meter: PoolMeter, workers: Collection[Worker], recent: Tally, deaths: Collection[Death] = ()
    ) -> None:
        self._recent = recent
        self._lost = Counter(death.worker.info.role for death in deaths if not death.is_replaced)
        self._usage = {worker.id: meter.usage(worker.id) for worker in workers}
        roles = {worker.info.role for worker in workers}
        self._only_embeds = bool(workers) and not any(worker.info.generates for worker in workers)
        if roles != {"colocated"}:  # a split cluster has both of its pools, even if one has lost every worker
            roles |= {"prefill"} if self._only_embeds else {"prefill", "decode"}
        self._members = {role: [w for w in workers if w.info.role == role] for role in ROLES if role in roles}
        # A decode worker computes short prompts in any case, and others because the prefill pool is busy.
        spilled = sum(recent.placements.get(reason, 0) for reason in ("decode_slack", "no_partner"))
        self._spilled_share = spilled / (spilled + recent.placements.get("short_prompt", 0) or 1)
        self.loads = {key: max(usage.computing, usage.decoding) for key, usage in self._usage.items()}
        self._findings = self._find_slow_stages()
        full = {role for stage, role, _ in self._findings if role and self._is_crowded(stage, role)}
        self.pools = [self._size(role, role in full) for role in self._members]

    @property
    def bottleneck(self) -> str | None:
        """A sentence for the operator. None if every pool is large enough and the SLOs are met."""
        for stage, role, share in self._findings[:1]:
            symptom = f"{share:.0%} of recent requests {SYMPTOMS[stage]}"
            if role is None:
                return f"KV transfer is the bottleneck: {symptom}. Check the links with `pdserve doctor`."
            if not self._is_crowded(stage, role):
                return (
                    f"The {NAMES[role]} workers are too slow even with one request each: {symptom}. More of "
                    "them would not help: give each more GPUs, or relax the SLO."
                )
            return self._shortage(role, symptom + self._overflow(role))
        short = [pool for pool in self.pools if 0 < pool.ready < pool.needed]
        if pool := max(short, key=lambda pool: pool.load / pool.ready, default=None):
            symptom = f"its load is {pool.load / pool.ready:.0%}, and queues grow above {TARGET_LOAD:.0%}"
            return self._shortage(pool.role, symptom + self._overflow(pool.role))
        return None

    def _shortage(self, role: Role, symptom: str) -> str:
        pool = next(pool for pool in self.pools if pool.role == role)
        workers = f"{pool.needed} worker{'s' if pool.needed > 1 else ''}"
        return (
            f"The {NAMES[role]} pool is the bottleneck: {symptom}. It needs {workers}, and has {pool.ready}."
        )

    def _overflow(self, role: Role) -> str:
        if role == "prefill" and self._spilled_prompts() > MUCH_OVERFLOW:
            return ", and decode workers are computing its prompts"
        if role == "decode" and self._recent.placements.get("decode_full"):
            return ", and prefill workers are decoding for it"
        return ""

    def _usages(self, role: Role) -> list[Utilisation]:
        return [self._usage[w.id] for w in self._members.get(role, []) if w.state in ("ready", "draining")]

    def _mean(self, role: Role, field: str) -> float:
        return fmean([getattr(usage, field) for usage in self._usages(role)] or [0.0])

    def _spilled_prompts(self) -> float:
        return self._spilled_share * self._mean("decode", "computing")

    def _find_slow_stages(self) -> list[tuple[str, Role | None, float]]:
        """Each stage that delays too many requests, its pool, and their share; the worst first."""
        recent = self._recent
        judged = sum(recent.verdicts.values())
        counts = recent.delays | {"refused": recent.misses.get("refused", 0)}
        blamed = {stage: self._pool_behind(stage) for stage in counts if counts[stage]}
        findings = []
        for stage, role in blamed.items():
            together = sum(counts[other] for other in blamed if blamed[other] == role)
            if together >= MIN_MISSES and together > TOLERATED_MISSES * judged:
                findings.append((stage, role, counts[stage] / judged))
        return sorted(findings, key=lambda finding: -finding[2])

    def _pool_behind(self, stage: str) -> Role | None:
        """None stands for the link between the pools."""
        if not (self._usages("prefill") or self._usages("decode")) and "colocated" in self._members:
            return "colocated"
        if self._only_embeds:
            return "prefill"
        # Decode workers serve without a prefill pool, and adaptive placement may have emptied it for them.
        if not self._usages("prefill") and (stage == "transfer" or not self._usages("decode")):
            return "prefill"
        if not self._usages("decode"):
            return "decode"
        room_used = self._mean("decode", "room_used")
        if stage == "transfer":  # a hand-off also waits for pages
            return "decode" if room_used > TARGET_LOAD else None
        if stage in LATE_STARTS:
            # A request queues until a decode worker has room. With adaptive placement it may be decoded on
            # its prefill worker instead, where it slows the prompts.
            placements = self._recent.placements
            has_spilled = placements.get("decode_full", 0) > TOLERATED_MISSES * sum(placements.values())
            is_blocked = stage != "prefill" and room_used > max(
                TARGET_LOAD, self._mean("prefill", "computing")
            )
            return "decode" if has_spilled or is_blocked else "prefill"
        is_interrupted = (
            self._spilled_prompts() > MUCH_OVERFLOW and self._mean("decode", "decoding") < TARGET_LOAD
        )
        return "prefill" if is_interrupted else "decode"

    def _is_crowded(self, stage: str, role: Role) -> bool:
        """Whether more workers would help."""
        usages = self._usages(role)
        is_plain = stage in ("prefill", "decode") and not self._overflow(role)
        return not (is_plain and usages) or any(usage.batch >= LONE_BATCH for usage in usages)

    def _size(self, role: Role, is_full: bool) -> PoolSize:
        """Work that adaptive placement gave to the other pool counts for the pool that it belongs to."""
        members = self._members[role]
        longest = max((self._usage[worker.id].seconds for worker in members), default=0)
        # A full pool's dead workers still count, or losing one would lower the number that it needs.
        load = float(self._lost[role] * is_full)
        for worker in members:
            usage = self._usage[worker.id]
            # A worker that has just been added did not cause the misses, so it asks for no more.
            if is_full and worker.state == "ready" and usage.seconds >= longest - SLICE_SECONDS:
                self.loads[worker.id] = 1.0
                load += 1
            elif role == "prefill":
                load += usage.computing
            else:
                own_prompts = usage.computing * (1 - self._spilled_share if role == "decode" else 1)
                load += max(usage.decoding, own_prompts)
        if role == "prefill":
            load += self._spilled_prompts() * len(self._usages("decode"))
        elif role == "decode":
            load += sum(usage.decoding for usage in self._usages("prefill"))
        needed = max(1, math.ceil(round(load / TARGET_LOAD, 6)))
        return PoolSize(role, sum(worker.state == "ready" for worker in members), load, needed)
