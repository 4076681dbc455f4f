"""Whether a model can run in a layout of ranks and, if not, the nearest layout in which it can."""

from collections.abc import Iterator
from dataclasses import replace

from pdserve.common.config.engine import EngineConfig
from pdserve.common.errors import UsageError
from pdserve.common.peers import MAX_RANKS
from pdserve.common.topology import Topology
from pdserve.models.experts.sizes import check_layout
from pdserve.models.fallback.spec import FallbackSpec
from pdserve.models.spec import ModelSpec


def check_topology(spec: ModelSpec, config: EngineConfig) -> None:
    if not (problem := _problem(spec, config)):
        return
    if spec.experts and config.dispatch_flag:
        spare = config.ep_num_redundant_experts
        spare += -(spec.experts.routing.experts + spare) % config.ep_size
        if not _problem(spec, replace(config, ep_num_redundant_experts=spare)):
            raise UsageError(problem)  # it names the spare slots that make this very layout work
    for other in sorted(_alternatives(config.topology), key=lambda each: _distance(config.topology, each)):
        sizes = {"tp_size": other.tp, "pp_size": other.pp, "attn_dp_size": other.attn_dp, "ep_size": other.ep}
        if not _problem(spec, replace(config, dp_size=1, **sizes)):  # type: ignore[arg-type]
            raise UsageError(f"{problem}. The nearest layout that works is {_flags(other, config.topology)}")
    raise UsageError(problem)


def most_stages(spec: ModelSpec) -> int:
    return 1 if isinstance(spec, FallbackSpec) else len(spec.cuts) - 1


def _problem(spec: ModelSpec, config: EngineConfig) -> str | None:
    layout, stages = config.topology, most_stages(spec)
    if layout.ranks > MAX_RANKS:
        return f"--tp-size times --pp-size is {layout.ranks}: a worker may have up to {MAX_RANKS} ranks"
    if layout.ranks % layout.hosts:
        return (
            f"--nnodes {layout.hosts} does not divide the worker's {layout.ranks} ranks: --tp-size counts "
            "a stage's ranks on all hosts together"
        )
    if layout.pp > stages:
        why = "some of its layers share a cache" if stages < spec.layers else "each needs a layer"
        why = "Transformers' layers run on one device" if isinstance(spec, FallbackSpec) else why
        return f"--pp-size {layout.pp} is too large: this model allows {stages}, because {why}"
    try:
        check_layout(spec, config)
    except UsageError as error:
        return str(error)
    return None


def _alternatives(asked: Topology) -> Iterator[Topology]:
    """On the same hosts, and with attention sets only if they were asked for."""
    for pp in range(1, MAX_RANKS + 1):
        for tp in (tp for tp in range(1, MAX_RANKS // pp + 1) if pp * tp % asked.hosts == 0):
            divisors = [n for n in range(1, tp + 1) if tp % n == 0]
            for sets in divisors if asked.attn_dp > 1 else [1]:
                yield from (Topology(pp, tp, sets, ep, asked.hosts) for ep in divisors)


def _distance(asked: Topology, other: Topology) -> tuple[float, ...]:
    """The same GPUs if possible, else fewer, else more. Then few changes, and small ones."""
    pairs = (asked.pp, other.pp), (asked.tp, other.tp), (asked.attn_dp, other.attn_dp), (asked.ep, other.ep)
    changes = [max(pair) / min(pair) for pair in pairs if pair[0] != pair[1]]
    return other.ranks > asked.ranks, abs(other.ranks - asked.ranks), len(changes), sum(changes)


def _flags(layout: Topology, asked: Topology) -> str:
    sizes = {
        "--pp-size": (layout.pp, asked.pp),
        "--attn-dp-size": (layout.attn_dp, asked.attn_dp),
        "--ep-size": (layout.ep, asked.ep),
    }
    others = "".join(f" {flag} {pair[0]}" for flag, pair in sizes.items() if max(pair) > 1)
    return f"--tp-size {layout.tp}{others}"
