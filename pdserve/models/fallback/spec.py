"""What the engine knows of a model that Transformers computes. It needs neither torch nor Transformers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdserve.common.errors import UsageError
from pdserve.models.spec import ModelSpec


class AttentionCall(NamedTuple):
    """One call of the attention interface in a forward pass. Each is a layer of the KV cache."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None
    scale: float
    soft_cap: float | None
    has_sinks: bool


@dataclass(frozen=True, kw_only=True)
class FallbackSpec(ModelSpec):
    """`kv_heads` and `head_dim` are those of the cache, to which every layer's keys and values are padded."""

    implementation: str
    config_digest: str
    parameters: int
    # The fingerprint leaves these out, as they follow from the first two.
    settings: dict[str, Any] = field(compare=False)  # config.json
    calls: tuple[AttentionCall, ...] = field(compare=False)
    body: str = field(compare=False)  # the name of the module that turns tokens into last hidden states

    @property
    def layer_parameters(self) -> int:
        return self.parameters - self.embedding_parameters

    def check_sizes(self, tp_size: int, ep_size: int) -> None:
        if tp_size > 1 or ep_size > 1:
            raise refusal(self.model_type, "it runs on one device", "leave out --tp-size and --ep-size")


def refusal(name: str, cause: str, remedy: str = "use a family that docs/models.md lists") -> UsageError:
    return UsageError(f"{name} cannot be served with --model-impl transformers, because {cause}: {remedy}")


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
