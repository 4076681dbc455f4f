"""DeepSeek-V4's stack of layers, as the decoder sees it."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from pdserve.models.blocks import BuildContext
from pdserve.models.compressed.attention import CompressedBlock
from pdserve.models.compressed.checkpoint import with_deepseek_names
from pdserve.models.compressed.experts import StreamExpertBlock
from pdserve.models.compressed.spec import CompressedGroups
from pdserve.models.compressed.streams import STREAMS, StreamMixer
from pdserve.models.pipeline import Stage
from pdserve.models.stack import CacheKind, Layer


class StreamStack:
    def __init__(self, context: BuildContext, groups: CompressedGroups, stage: Stage) -> None:
        context = self.renamed(context)
        self._layers, self._carried = context.spec.layers, context.carried
        self.kinds: dict[int, CacheKind] = {}  # each layer reads several page tables
        self._groups = groups.from_layer(stage.layers.start)
        copies = replace(context, loader=stage.for_copies(context.loader))
        self._streams = StreamMixer(copies, "model.hc_head", is_last=True)

    def renamed(self, context: BuildContext) -> BuildContext:
        return with_deepseek_names(context)

    def layer(self, context: BuildContext, index: int, earlier: Sequence[Layer]) -> Layer:
        name = f"model.layers.{index}"
        return CompressedBlock(context, name, index, self._groups), StreamExpertBlock(context, name, index)

    def caches(self, pool: Tensor, page_size: int) -> list[Tensor]:
        """Each layer gets the whole page, and finds its own parts in it."""
        return [pool.view(len(pool), 1, 1, page_size, -1)] * self._layers

    def begin(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        self._streams.begin(tokens, hidden)
        return self._carried[STREAMS]

    def end(self, hidden: Tensor) -> None:
        self._streams.read(hidden)
