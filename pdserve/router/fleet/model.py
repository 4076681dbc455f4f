"""One served model: its versions, and how its requests are divided among them."""

from collections import Counter
from collections.abc import Mapping
from itertools import permutations
from random import Random

from pdserve.common.errors import Refused
from pdserve.common.messages import TrafficShares
from pdserve.common.tenants import Tenant
from pdserve.router.dispatch.unanswered import Kind
from pdserve.router.fleet.version import ModelVersion
from pdserve.router.workers.state import Worker

NOT_READY = "The requested model is not ready"  # unnamed: a tenant may know only its adapter
JUST_STOPPED = "its workers have just stopped serving"  # the next tick finds the reason


class ServedModel:
    def __init__(self, given_name: str) -> None:
        self.given_name = given_name  # by --models or --served-model-name; otherwise its cards name it
        self.versions: dict[str, ModelVersion] = {}
        self.traffic: TrafficShares | None = None
        self._has_opened = False
        self._paths: dict[str, None] = {}  # an ordered set: the names of its earlier versions

    @property
    def names(self) -> list[str]:
        """Without a given name each version is named by its path, and any of those will do.

        So will an earlier version's path, which clients and the tenants file may still have.
        """
        cards = [version.card.name for version in self.versions.values() if version.card]
        return list(dict.fromkeys(filter(None, [self.given_name, *cards, *self._paths])))

    @property
    def name(self) -> str:
        return next(iter(self.names), "")

    @property
    def workers(self) -> list[Worker]:
        return [
            worker for version in self.versions.values() for worker in version.membership.workers.values()
        ]

    @property
    def has_workers(self) -> bool:
        return any(version.infos for version in self.versions.values())

    @property
    def fingerprints(self) -> list[dict[str, str]]:
        return [info.fingerprint for version in self.versions.values() for info in version.infos]

    @property
    def unanswered(self) -> int:
        return sum(version.dispatcher.unanswered for version in self.versions.values())

    @property
    def obstacle(self) -> str | None:
        """Why no request for it can be served now, or None."""
        if self.weights():
            return None
        reasons = {
            label: version.obstacle or "its share of traffic is 0" for label, version in self.versions.items()
        }
        if len(reasons) > 1:
            return "; ".join(f"version {label}: {reason}" for label, reason in reasons.items())
        return next(iter(reasons.values()), "no worker has joined")

    @property
    def notices(self) -> list[str]:
        """For an operator: why its requests are refused, or which call they wait for."""
        if obstacle := self.obstacle:
            return [f"{self.name or 'A model'} cannot serve: {obstacle}."]
        notices = []
        for version in self.versions.values():
            name = f"{self.name}@{version.name}" if len(self.versions) > 1 else self.name
            control = version.membership.updates.control
            if control.released:
                tags = " and ".join(sorted(control.released))
                notices.append(f"{name} has released {tags}: requests wait for /resume_memory_occupation.")
            if control.pause:
                notices.append(f"{name} is paused: requests wait for /continue_generation.")
        return notices

    def is_open_to(self, tenant: Tenant | None) -> bool:
        return tenant is None or tenant.models is None or any(name in tenant.models for name in self.names)

    def version_named(self, name: str) -> ModelVersion:
        """By the label of its present weights: an earlier one would promise weights that are gone."""
        for version in self.versions.values():
            if version.name == name:
                return version
        known = ", ".join(version.name for version in self.versions.values()) or "none"
        raise Refused(404, f"{self.name} has no version {name[:100]!r}. Its versions are: {known}.", "model")

    def merge_versions(self, now: float) -> None:
        """Workers that started with two labels are one version, if it was updated from one to the other."""
        for version, other in permutations(self.versions.values(), 2):
            if other.infos and version.infos and version.supersedes(other):
                version.merged.add(other.label)
                other.dissolve(now)

    def unanswered_by_kind(self, without: ModelVersion | None = None) -> Counter[Kind]:
        others = (version for version in self.versions.values() if version is not without)
        return sum((version.dispatcher.unanswered_by_kind() for version in others), Counter())

    def weights(self) -> dict[ModelVersion, float]:
        """The versions that get new requests now, each with its weight.

        A version that has never had both a prefill and a decode worker serves only if no other can, as late
        in a rolling update. Among the rest, those with a share of traffic exclude those without one.
        """
        shares = self.traffic.by_version if self.traffic else {}
        able = [
            each
            for each in self.versions.values()
            if each.card and shares.get(each.label) != 0 and each.membership.ready
        ]
        complete = [each for each in able if each.has_opened]
        if not (usable := complete or (able if self._has_opened else [])):
            return {}
        listed = {each: shares[each.label] for each in usable if each.label in shares}
        return listed or {each: len(each.membership.ready) for each in usable}

    def choose(self, random: Random, now: float, label: str | None = None) -> ModelVersion:
        """The version for a new request: the one with this label, or else one by weight."""
        if label is not None:
            version = self.versions[label]
            if not (version.card and version.membership.ready):
                raise Refused(503, f"Version {label} is not ready: {version.obstacle or JUST_STOPPED}.")
        elif len(weights := self.weights()) > 1:
            (version,) = random.choices(list(weights), list(weights.values()))
        elif weights:
            (version,) = weights
        else:
            return self._without_workers()
        version.chosen_at = now
        return version

    def check_open(self, version: ModelVersion) -> None:
        """Raise unless a request that was planned for this version may start."""
        if not (self._has_opened and version.membership.serving):
            raise Refused(503, f"{NOT_READY}: {version.obstacle or JUST_STOPPED}.")

    def set_traffic(self, shares: Mapping[str, float], router_name: str) -> None:
        """A version may be named by any label that it has had. The shares keep its first one."""
        shares = {self._first_label(label): share for label, share in shares.items()}
        ready = [label for label, version in self.versions.items() if version.membership.ready]
        if not ready:
            raise Refused(503, "The shares are kept by the model's workers, and none is ready.")
        if shares and not any(shares.get(label) for label in ready):
            raise Refused(
                400, f"Give a share above 0 to a version that has workers: {', '.join(ready)}.", "shares"
            )
        unknown = [label for label in shares if label not in self.versions]
        # A version may get its share before it starts. But a slip must not move all traffic to the others.
        if unknown and (unlisted := [label for label in ready if label not in shares]):
            problem = f"No version has the label {unknown[0][:100]!r}, and {unlisted[0]} is not listed"
            raise Refused(400, f"{problem}: correct the label, or give {unlisted[0]} a share too.", "shares")
        count = self.traffic.edition[0] + 1 if self.traffic else 1
        self.traffic = TrafficShares((count, router_name), dict(shares))
        self._spread_traffic()

    def tick(self, now: float) -> None:
        for label, version in list(self.versions.items()):
            version.tick(now, has_successor=len(self.versions) > 1)
            self._has_opened |= version.has_opened
            if len(self.versions) > 1 and version.is_idle:
                del self.versions[label]
                if version.card and not self.given_name:
                    self._paths[version.card.name] = None
        self._spread_traffic()

    def _first_label(self, label: str) -> str:
        return next((first for first, version in self.versions.items() if version.takes(label)), label)

    def _without_workers(self) -> ModelVersion:
        """Tokenising and describing a model need only its card. `check_open` refuses the rest."""
        shares = self.traffic.by_version if self.traffic else {}
        known = [each for each in self.versions.values() if each.card and shares.get(each.label) != 0]
        if not known:
            raise Refused(503, f"{NOT_READY}: {self.obstacle}.")
        return max(known, key=lambda each: len(each.membership.serving))

    def _spread_traffic(self) -> None:
        """Adopt the latest shares that any worker has, and give them to the workers that lack them."""
        workers = [
            (version, worker) for version in self.versions.values() for worker in version.membership.ready
        ]
        known = [self.traffic, *(worker.status.traffic for _, worker in workers if worker.status)]
        self.traffic = max(filter(None, known), key=lambda shares: shares.edition, default=None)
        for version, worker in workers:
            if self.traffic and worker.status and worker.status.traffic != self.traffic:
                worker.status.traffic = self.traffic  # if that is lost, the worker's next status shows it
                version.dispatcher.outbox.messages.append((worker.id, self.traffic))
                version.driver.flush_messages()
