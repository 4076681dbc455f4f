"""From the flags to what is planned for: the model, the card, and any measured profiles."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.models.architectures import UnknownArchitecture
from pdserve.models.drafts.files import DraftFiles, describe_drafter
from pdserve.models.experts.sizes import nixl_model_needs
from pdserve.models.loading.files import ModelFiles
from pdserve.models.shapes import SHAPES
from pdserve.sim.config import Hardware, Parallel, Serving
from pdserve.sim.estimate.cards import CARDS, GpuCard, card_of, load_card
from pdserve.sim.estimate.model import PlannedModel
from pdserve.sim.matching import as_profiled, flag_values, profile_for, read_model
from pdserve.sim.profile import Profile, load_profile

CARD_FIGURES = ("collective_gbps", "link_gbps", "gpus_per_host")


@dataclass(frozen=True)
class Sources:
    name: str  # of the model
    hardware: Hardware
    profiles: dict[Parallel, Profile]
    # Step times can be estimated only if both of these are known.
    model: PlannedModel | None = None
    card: GpuCard | None = None
    flags: list[str] = field(default_factory=list)  # a worker's, for the precision
    has_own_profiles: bool = True  # and not the one that comes with pdserve
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    acceptance: float = 0.0
    draft: DraftFiles | None = None

    @property
    def device(self) -> str:
        return self.card.name if self.card else next(iter(self.profiles.values())).device


def find_sources(
    serving: Serving, hardware: Hardware, speculation: SpeculationConfig, given: Collection[str]
) -> Sources:
    """`given` names the flags that the user set. The others follow the card, or the profile."""
    if bool(speculation.most_drafts) != (serving.speculative_acceptance is not None):
        raise UsageError(
            "--speculative-algorithm and --speculative-acceptance go together: give both, such as 0.7 for "
            "the acceptance. `pdserve bench speculation` measures it"
        )
    if "profile" in given:
        sources, files = _from_profiles(serving, hardware, "gpu" in given, bool(speculation.most_drafts))
    else:
        sources, files = _from_config(serving, hardware)
    if card := sources.card:
        figures = {name: getattr(card, name) for name in CARD_FIGURES if name not in given}
        sources = replace(sources, hardware=replace(hardware, **figures))
    if hardware.moe_a2a_backend == "nixl":
        _check_nixl(sources)
    if not speculation.most_drafts:
        return sources
    if not (files and card):
        raise UsageError("the cost of speculation is estimated from a config: give --model-path and --gpu")
    # A head that has not been named is taken to have the usual shape.
    draft = describe_drafter(speculation, ModelConfig(load_format="dummy"), replace(files, source=None), [])
    return replace(
        sources, speculation=speculation, acceptance=serving.speculative_acceptance or 0.0, draft=draft
    )


def _check_nixl(sources: Sources) -> None:
    spec, remedy = sources.model.spec if sources.model else None, "leave --moe-a2a-backend out"
    if not (spec and spec.experts):
        raise UsageError(f"{sources.name} has no experts that pdserve dispatches: {remedy}")
    if not all(nixl_model_needs(spec).values()):
        raise UsageError(f"NIXL's kernels are not compiled for the sizes of {sources.name}: {remedy}")
    if sources.card in (CARDS["a100"], CARDS["l40s"]):
        raise UsageError(f"NIXL's dispatch needs Hopper or newer, not the {sources.device}: {remedy}")


def _from_config(serving: Serving, hardware: Hardware) -> tuple[Sources, ModelFiles]:
    shipped, card = load_profile(hardware.profile), load_card(hardware.gpu)
    name = serving.model_path or shipped.model
    try:
        files = read_model(name)
    except UnknownArchitecture as error:
        raise UsageError(
            f"{error.name} models run with Transformers' layers, whose speed cannot be estimated: measure "
            f"it with `pdserve bench profile --model-path {name}`, and give that as --profile alone"
        ) from None
    model = PlannedModel(files.spec, serving.quantization, serving.kv_cache_dtype != "auto")
    if model.has_fp8_kv and not card.fp8_tflops:
        raise UsageError(f"the {card.name} has no fp8, so it has no fp8 KV cache: leave --kv-cache-dtype out")
    flags = [f"{flag}={value}" for flag, value in _precision(serving).items()]
    profiles = {}
    if card == card_of(shipped.device) and not flags:
        with suppress(UsageError):
            profiles[shipped.parallel] = profile_for(name, shipped, hardware.profile)
    return Sources(name, hardware, profiles, model, card, flags, has_own_profiles=False), files


def _from_profiles(
    serving: Serving, hardware: Hardware, names_gpu: bool, needs_config: bool
) -> tuple[Sources, ModelFiles | None]:
    is_one_file = Path(hardware.profile).expanduser().is_file()
    names = [hardware.profile] if is_one_file else [each.strip() for each in hardware.profile.split(",")]
    loaded = [load_profile(each) for each in names]
    first, name = loaded[0], serving.model_path or loaded[0].model
    profiles: dict[Parallel, Profile] = {}
    for path, profile in zip(names, loaded, strict=True):
        if (profile.device, profile.worker_flags) != (first.device, first.worker_flags):
            raise UsageError(f"{path} and {names[0]} differ in their card or precision: give only one")
        if profile.parallel in profiles:
            raise UsageError(f"{path} is of the same layout as another profile: give only one")
        profiles[profile.parallel] = profile_for(name, profile, path)
    for flag, value in _precision(serving).items():
        if flag_values(first).get(flag) != value:
            raise UsageError(f"{names[0]} was measured without {flag} {value}: leave one of the two out")
    card = load_card(hardware.gpu) if names_gpu else card_of(first.device)
    if card in CARDS.values() and card != card_of(first.device):
        remedy = "leave out --gpu" if card_of(first.device) else "give --gpu a file that describes it"
        raise UsageError(f"{names[0]} was measured on {first.device}: {remedy}, or leave out --profile")
    files = None
    if needs_config or any(parallel.gpus > 1 for parallel in profiles):
        files = read_model(name)
    elif serving.model_path or name in SHAPES or Path(name).is_dir():
        with suppress(UsageError):  # the profile is enough for its own layout
            files = read_model(name)
    model = as_profiled(files.spec, first) if files else None
    return Sources(name, hardware, profiles, model, card, first.worker_flags), files


def _precision(serving: Serving) -> dict[str, str]:
    values = {"--quantization": serving.quantization, "--kv-cache-dtype": serving.kv_cache_dtype}
    return {flag: value for flag, value in values.items() if value and value != "auto"}
