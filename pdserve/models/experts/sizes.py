"""Which layouts can dispatch a model's experts, and what share of its weights each rank then has."""

from dataclasses import replace
from importlib.util import find_spec

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.models.formats.sizing import layer_bytes
from pdserve.models.spec import ModelSpec

# What the kernels of nixl_ep are compiled for: hidden sizes, and the most experts for a token.
NIXL_WIDTHS = (2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192)
NIXL_CHOICES = 9
NIXL_BUILDS = ("nixl_ep_cu13", "nixl_ep_cu12")


def check_layout(spec: ModelSpec, config: EngineConfig) -> None:
    """Raise unless a worker with these settings can serve the model."""
    if not (flag := config.dispatch_flag):
        return spec.check_sizes(config.tp_size, config.ep_size)
    if not spec.experts:
        raise UsageError(
            f"{flag} is for mixtures of experts that pdserve runs natively, and this model is not one: leave "
            "it out, and start a worker for each copy of the model"
        )
    ranks, sets, groups = config.tp_size, config.topology.attn_dp, config.ep_size
    for name, size in (("--attn-dp-size", sets), ("--ep-size", groups)):
        if ranks % size:
            divisors = (n for n in range(1, ranks + 1) if ranks % n == 0)
            nearest = min(divisors, key=lambda n: max(n / size, size / n))
            raise UsageError(
                f"{name} {size} must divide --tp-size {ranks}, which counts the ranks of all sets: give "
                f"{name} {nearest}, or --tp-size {-(-ranks // size) * size}"
            )
    if config.moe_a2a_backend == "nixl":
        _check_nixl_sizes(spec, config)
    count, redundant = spec.experts.routing.experts, config.ep_num_redundant_experts
    if lacking := -(count + redundant) % groups:
        raise UsageError(
            f"--ep-size {groups} does not divide {count} experts and {redundant} redundant ones: give "
            f"--ep-num-redundant-experts {redundant + lacking}"
        )
    if groups == 1 and (config.enable_eplb or redundant):
        raise UsageError(
            "with --ep-size 1 every rank has a part of every expert, so there is nothing to balance: raise "
            "it, or leave out --enable-eplb and --ep-num-redundant-experts"
        )
    if spec.experts.intermediate % (ranks // groups):
        raise UsageError(
            f"the {ranks // groups} ranks of an expert group do not divide an expert's width of "
            f"{spec.experts.intermediate}: give --ep-size {ranks}"
        )
    try:
        _without_experts(spec).check_sizes(ranks // sets, 1)
    except UsageError as error:
        raise UsageError(f"each attention set has {ranks // sets} ranks, and {error}") from None


def nixl_model_needs(spec: ModelSpec) -> dict[str, bool]:
    """What NIXL's dispatch requires of a model, and whether this one has it."""
    assert spec.experts
    width = spec.experts.latent or spec.hidden
    return {
        f"a hidden size among {', '.join(map(str, NIXL_WIDTHS))}": width in NIXL_WIDTHS,
        f"at most {NIXL_CHOICES} experts for a token": spec.experts.routing.top_k <= NIXL_CHOICES,
    }


def _check_nixl_sizes(spec: ModelSpec, config: EngineConfig) -> None:
    stands_in = config.single_rank
    needs = {
        f"--ep-size {config.tp_size}, as --tp-size": config.ep_size == config.tp_size,
        **nixl_model_needs(spec),
        "attention sets of one rank, with --single-rank": not stands_in or config.topology.attn_tp == 1,
    }
    _require_for_nixl(needs)


def check_nixl_worker(config: EngineConfig, on_gpu: bool, dtype: str) -> None:
    is_installed = config.single_rank or any(map(find_spec, NIXL_BUILDS))
    _require_for_nixl(
        {"a GPU": on_gpu, "--dtype bfloat16": dtype == "bfloat16", "NIXL 1.5.2 or newer": is_installed}
    )


def _require_for_nixl(needs: dict[str, bool]) -> None:
    if lacking := [need for need, is_met in needs.items() if not is_met]:
        raise UsageError(f"--moe-a2a-backend nixl needs {'; and '.join(lacking)}. nccl does not")


def rank_share(model: ModelConfig, spec: ModelSpec, config: EngineConfig) -> float:
    """Roughly. Experts are divided among all ranks, and the other weights among those of one set."""
    topology = config.topology
    if not spec.experts or not config.dispatch_flag:
        return 1 / topology.ranks
    whole, rest = (layer_bytes(each, model.quantization, 2) for each in (spec, _without_experts(spec)))
    experts = (whole - rest) / (whole + 2 * spec.embedding_parameters)
    slots = 1 + config.ep_num_redundant_experts / spec.experts.routing.experts
    return (experts * slots / topology.tp + (1 - experts) / topology.attn_tp) / topology.pp


def _without_experts(spec: ModelSpec) -> ModelSpec:
    assert spec.experts
    return replace(spec, experts=replace(spec.experts, intermediate=0))
