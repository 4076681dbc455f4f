"""What the engine needs of a model. `Decoder` is the native one, and `fallback` has Transformers'."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from pdserve.common.layout import LayerGroups
from pdserve.kernels.interface import Batch, Kernels
from pdserve.models.group import Group
from pdserve.models.pipeline import Stage
from pdserve.models.spec import ModelSpec

LayerCallback = Callable[[int], None]  # called with the number of layers queued so far


class LanguageModel(Protocol):
    spec: ModelSpec
    groups: LayerGroups
    kernels: Kernels
    group: Group
    stage: Stage
    embedding: Tensor  # its device and dtype are those of the activations
    on_batch: Callable[[Batch], None]  # `forward` calls it first

    def forward(
        self,
        tokens: Tensor,
        hidden: Tensor,
        batch: Batch,
        caches: list[Tensor],
        on_layer: LayerCallback | None = None,
    ) -> None:
        """Store the tokens' KV, and fill `hidden` with their last hidden states.

        If the batch has `output_rows`, the other rows need only show whether they were finite.
        """

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], for any rows of what `forward` gave."""

    def final_states(self, hidden: Tensor) -> Tensor:
        """Such rows after the final norm: Transformers' `last_hidden_state`."""

    def caches(self, pool: Tensor, page_size: int) -> list[Tensor]:
        """Each layer's view of the pool, whose first axis is the page."""

    def warm_up(self, caches: list[Tensor]) -> None:
        """Compile the attention kernels."""

    def reserve_rounds(self, tokens: int) -> None:
        """Prepare for tentative batches of up to so many tokens."""

    def accept(self, batch: Batch, caches: list[Tensor]) -> None:
        """Advance recurrent state over the last tentative batch, its chunks cut to what was accepted."""
