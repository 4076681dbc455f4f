"""The commands and the Helm values that start a deployment."""

import itertools
import shlex
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pdserve.bench.results.format import Slo
from pdserve.common.peers import Role
from pdserve.sim.config import Hardware, Parallel
from pdserve.sim.planning.candidates import Deployment

Settings = dict[str, Any]  # by flag, without its dashes

# `pdserve up` takes these for each pool.
POOL_SIZES = ("tp-size", "attn-dp-size", "ep-size", "pp-size", "ep-num-redundant-experts")
JOIN_PORT = 29500


def _words(settings: Mapping[str, Any]) -> list[str]:
    flags = (
        [f"--{name}"] if value is True else [f"--{name}", str(value)] for name, value in settings.items()
    )
    return list(itertools.chain(*flags))


def _of_ranks(parallel: Parallel, hardware: Hardware) -> Settings:
    values = {field.name: getattr(parallel, field.name) for field in fields(parallel)}
    settings = {name.replace("_", "-"): v for name, v in values.items() if v != getattr(Parallel, name)}
    if parallel.dispatches and hardware.moe_a2a_backend == "nixl":
        settings["moe-a2a-backend"] = "nixl"
    # The plan takes the experts' load to be balanced.
    return settings | ({"enable-eplb": True} if parallel.dispatches and parallel.ep_size > 1 else {})


class Launch:
    def __init__(
        self, deployment: Deployment, model: str, flags: list[str], slo: Slo, hardware: Hardware
    ) -> None:
        """`flags` are those that all workers share, each as --name or --name=value."""
        self._deployment, self._model, self._host = deployment, model, hardware.gpus_per_host
        family = deployment.family
        self._pools: dict[Role, int] = {role: n for role, n in deployment.layout.pools.items() if n}
        self._ranks = {role: _of_ranks(family.parallel(role), hardware) for role in self._pools}
        self._workers: Settings = {"chunked-prefill-size": family.chunk}
        for name, has_value, value in (flag.removeprefix("--").partition("=") for flag in flags):
            self._workers[name] = value if has_value else True
        limits = {"slo-ttft-ms": slo.ttft_ms, "slo-tpot-ms": slo.tpot_ms, "slo-itl-ms": slo.itl_ms}
        self._router: Settings = {"placement": family.placement}
        self._router |= {
            name: int(ms) if ms == int(ms) else ms for name, ms in limits.items() if ms is not None
        }
        if family.routing.adaptive_without:
            self._router["adaptive-without"] = family.routing.adaptive_without

    def commands(self) -> str:
        first, *others = self._ranks.values()
        differing = {name for other in others for name in first | other if first.get(name) != other.get(name)}
        if self._deployment.gpus > self._host or differing - set(POOL_SIZES):
            return self._by_hand()
        settings: Settings = dict(self._pools.items())
        for role, ranks in self._ranks.items():
            settings |= {f"{role}-{name}" if name in differing else name: v for name, v in ranks.items()}
        return shlex.join(["pdserve", "up", self._model, *_words(settings | self._workers | self._router)])

    def helm_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {"model": self._model, "router": {"settings": self._router}}
        values["worker"] = {"settings": self._workers}
        for role, count in self._deployment.layout.pools.items():
            values[role] = {"replicas": count}
            if count:
                gpus, hosts = self._deployment.family.parallel(role).gpus, self._hosts(role)
                values[role] |= {"hosts": hosts} if hosts > 1 else {}
                values[role] |= {"gpu": {"count": gpus // hosts}, "settings": self._ranks[role]}
        return values

    def _hosts(self, role: Role) -> int:
        return -(-self._deployment.family.parallel(role).gpus // self._host)

    def _by_hand(self) -> str:
        lines = [
            "# Give every host the same PDSERVE_CLUSTER_SECRET, and the router's address as ROUTER.",
            shlex.join(["pdserve", "router", "--host", "0.0.0.0", *_words(self._router)]),
        ]
        for role, count in self._pools.items():
            gpus, hosts = self._deployment.family.parallel(role).gpus, self._hosts(role)
            workers = f"{count} {role.replace('colocated', 'co-located')} worker{'s' * (count > 1)}"
            if hosts > 1:
                lines.append(
                    f"# {workers} of {hosts} hosts. On each of a worker's hosts, with NODE_RANK from 0 to "
                    f"{hosts - 1}, and FIRST_HOST the address of the one with 0:"
                )
                place = (
                    f'--nnodes {hosts} --node-rank "$NODE_RANK" --dist-init-addr "$FIRST_HOST:{JOIN_PORT}"'
                )
            else:
                lines.append(
                    f"# {workers} of {gpus} GPU{'s' * (gpus > 1)}. For each, with its first as FIRST_GPU:"
                )
                place = '--base-gpu-id "$FIRST_GPU"'
            mode: Settings = {} if role == "colocated" else {"disaggregation-mode": role}
            settings = {"model-path": self._model, **mode, **self._ranks[role], **self._workers}
            words = shlex.join(["pdserve", "worker", *_words(settings), "--host", "0.0.0.0"])
            lines.append(f'{words} --registry "http://$ROUTER:30000" {place}')
        return "\n".join(lines)
