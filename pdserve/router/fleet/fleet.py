"""Which model and version each worker belongs to, and which one a request goes to. No sockets or clock."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from random import Random

from pdserve.common.card import UNLABELLED, ModelCard
from pdserve.common.config.routing import RoutingConfig, SloConfig
from pdserve.common.errors import Refused
from pdserve.common.peers import WorkerInfo
from pdserve.common.tenants import Tenant
from pdserve.router.dispatch.dispatcher import Dispatcher, ExternalPairing
from pdserve.router.dispatch.driver import RouterPlatform
from pdserve.router.fleet.model import NOT_READY, ServedModel
from pdserve.router.fleet.version import ModelVersion


def _model_is_needed(known: str) -> Refused:
    return Refused(400, f"Several models are served: give one of {known} as `model`.", "model")


class Fleet:
    def __init__(
        self,
        name: str,
        routing: RoutingConfig,
        slo: SloConfig,
        platform: RouterPlatform,
        expected_workers: int | None = None,
        pairing: ExternalPairing | None = None,
    ) -> None:
        """The first version waits for `expected_workers`."""
        self.name = name
        self._routing, self._slo, self._platform = routing, slo, platform
        self._expected, self._pairing = expected_workers, pairing
        self.declared = routing.slo_by_model(slo)
        # A model stays when its workers are gone, so that its requests get 503 and not another model's reply.
        self.models = [ServedModel(each) for each in self.declared]
        self._homes: dict[str, ModelVersion] = {}  # by worker
        self._random = Random(name)
        self._versions_made = 0

    @property
    def versions(self) -> Iterator[ModelVersion]:
        return (version for model in self.models for version in model.versions.values())

    @property
    def obstacle(self) -> str | None:
        """Why no model can serve now, or None."""
        reasons = [model.obstacle for model in self.models]
        if len(reasons) < 2:
            return reasons[0] if reasons else "no worker has joined"
        named = (f"{model.name}: {reason}" for model, reason in zip(self.models, reasons, strict=True))
        return "; ".join(named) if all(reasons) else None

    @property
    def notices(self) -> list[str]:
        """What keeps some requests from being served, although the cluster has no obstacle."""
        if self.obstacle:
            return []
        return [notice for model in self.models for notice in model.notices]

    @property
    def is_repairable(self) -> bool:
        """Whether it has workers that a call could put to work: an update, or new shares of traffic.

        Not while a version is still starting here, since other routers may be serving it.
        """
        states = {each: {w.state for w in each.membership.workers.values()} for each in self.versions}
        if any(own & {"connecting", "ready"} for each, own in states.items() if not each.has_opened):
            return False
        return any(own & {"ready", "outdated"} for own in states.values())

    def version_of(self, worker_id: str) -> ModelVersion:
        return self._homes[worker_id]

    def model_of(self, worker_id: str) -> ServedModel:
        return next(model for model in self.models if self._homes[worker_id] in model.versions.values())

    def usable_by(self, tenant: Tenant | None) -> list[ServedModel]:
        return [model for model in self.models if model.is_open_to(tenant)]

    def find(self, name: str | None, tenant: Tenant | None = None) -> tuple[ServedModel, str | None]:
        """The model that a request names, and the version if it is written as NAME@VERSION.

        No error names a model that the tenant may not use.
        """
        if not any(model.names for model in self.models):
            raise Refused(503, f"The cluster is not ready: {self.obstacle}.")
        usable, (model, label) = self.usable_by(tenant), self._named(name or "")
        known = ", ".join(filter(None, (each.name for each in usable))) or "none"
        if not usable or (model and model not in usable):
            raise Refused(403, f"This key may not use that model. Those that it may use: {known}.", "model")
        if model:
            return model, None if label is None else model.version_named(label).label
        if len(self.models) == 1 or (not name and (self.declared or len(usable) == 1)):
            return usable[0], None
        if not name:
            raise _model_is_needed(known)
        raise Refused(404, f"The model {name[:100]!r} is not served here. Those that are: {known}.", "model")

    def _named(self, name: str) -> tuple[ServedModel | None, str | None]:
        stem, _, label = name.rpartition("@")
        for wanted, version in (name, None), (stem, label):
            for model in self.models:
                if wanted in model.names:
                    return model, version
        return None, None

    def choose(self, name: str | None, now: float, tenant: Tenant | None = None) -> ModelVersion:
        model, label = self.find(name, tenant)
        return model.choose(self._random, now, label)

    def version_to_change(self, name: str | None, new_label: str | None = None) -> ModelVersion:
        """The version that a pause or an update is for."""
        # To take the first model, as a request does, would leave the others serving with no word of it.
        if not name and len(self.models) > 1:
            raise _model_is_needed(", ".join(model.name for model in self.models))
        model, label = self.find(name)
        versions = [model.versions[label]] if label else list(model.versions.values())
        if not versions:
            raise Refused(503, f"{NOT_READY}: {model.obstacle}.")
        if len(versions) > 1:
            names = " or ".join(f"{model.name}@{each.name}" for each in versions)
            raise Refused(400, f"Several versions are served: give {names} as `model`.", "model")
        if new_label and any(
            each.takes(new_label) for each in model.versions.values() if each not in versions
        ):
            raise Refused(
                409, f"Another version has the label {new_label}: choose a new one.", "weight_version"
            )
        return versions[0]

    def owner(self, card: ModelCard) -> tuple[ServedModel, ModelVersion]:
        """Of the card that a request was tokenised for."""
        for model in self.models:
            if version := model.versions.get(card.version_name):
                version.refresh_card()  # other workers may have taken over since the last tick
                if card in version.cards:
                    return model, version
        raise Refused(503, "The served model changed while the request was being read. Send it again.")

    def tick(self, listing: Mapping[str, WorkerInfo], now: float) -> None:
        for version in self.versions:
            version.listing = {id: info for id, info in listing.items() if self._homes.get(id) is version}
        for model in self.models:
            model.merge_versions(now)
        self._homes = {info.id: version for version in self.versions for info in version.infos}
        # Named workers first, so that routers which see the same listing make the same models of it.
        for info in sorted(
            (each for each in listing.values() if each.id not in self._homes),
            key=lambda each: not each.is_named,
        ):
            self._homes[info.id] = version = self._version_for(info)
            version.listing[info.id] = info
        for model in self.models:
            model.tick(now)
        self._finish_renaming()

    def _finish_renaming(self) -> None:
        """After a rolling change of --served-model-name, the one model answers to any name again."""
        if self.declared or len(self.models) != 2:
            return
        for old, new in self.models, self.models[::-1]:
            if all(each.is_idle and each.fingerprint in new.fingerprints for each in old.versions.values()):
                self.models.remove(old)
                return

    def _model_for(self, info: WorkerInfo) -> ServedModel:
        if model := next(self._candidates(info), None):
            return model
        self.models.append(ServedModel(info.model if self.declared else ""))
        return self.models[-1]

    def _candidates(self, info: WorkerInfo) -> Iterator[ServedModel]:
        """The known models that a new worker could belong to, the surest first."""
        yield from (model for model in self.models if info.model in model.names)
        # Without a name on both sides, only the weights can say that it is the same model.
        for model in self.models:
            if not (info.is_named and model.given_name) and info.fingerprint in model.fingerprints:
                yield model
        if self.declared:
            return
        only = self.models[0] if len(self.models) == 1 else None
        if only and not only.has_workers:
            yield only  # it has been renamed
        if info.is_named:
            return
        yield from (model for model in self.models if not model.given_name)
        # A named model must not answer with a checkpoint that was never given its name. If it is the only
        # model and has this version, the worker is probably a mistake, and that version refuses it.
        if only and (info.weight_version or UNLABELLED) in only.versions:
            yield only

    def _version_for(self, info: WorkerInfo) -> ModelVersion:
        model, label = self._model_for(info), info.weight_version or UNLABELLED
        if info.is_named or not (self.declared or model.has_workers or len(self.models) > 1):
            model.given_name = info.model if info.is_named else ""
        updated = (each for each in model.versions.values() if each.label != label and each.takes(label))
        label = next((each.label for each in updated), label)
        if label not in model.versions:
            if self._routing.placement == "adaptive" and not self.slo_of(model).limits_ms:
                routing = replace(self._routing, placement="fixed")  # a model that --models does not list
            else:
                routing = self._routing
            dispatcher = Dispatcher(
                f"{self.name}.{self._versions_made}", routing, self.slo_of(model), self._pairing
            )
            expected = None if self._versions_made else self._expected
            model.versions[label] = ModelVersion(label, dispatcher, self._platform, expected)
            self._versions_made += 1
        return model.versions[label]

    def slo_of(self, model: ServedModel) -> SloConfig:
        return self.declared.get(model.given_name, self._slo)
