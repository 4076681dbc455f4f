"""From pages to byte ranges."""

from collections.abc import Sequence
from typing import NamedTuple

from pdserve.common.layout import KVLayout, Shard


class Span(NamedTuple):
    """Bytes to copy, as offsets into the sender's and the receiver's region of that name."""

    region: str
    source: int
    target: int
    length: int


def plan_pages(region: str, page_bytes: int, sources: Sequence[int], targets: Sequence[int]) -> list[Span]:
    """Copy each source page to its target, merging pages that are adjacent on both sides."""
    spans: list[Span] = []
    for source_page, target_page in zip(sources, targets, strict=True):
        source, target = source_page * page_bytes, target_page * page_bytes
        last = spans[-1] if spans else None
        if last and (last.source + last.length, last.target + last.length) == (source, target):
            spans[-1] = last._replace(length=last.length + page_bytes)
        else:
            spans.append(Span(region, source, target, page_bytes))
    return spans


def plan_ranks(layout: KVLayout, sender: Shard, receiver: Shard, pages: Sequence[Span]) -> list[Span]:
    """What one sending rank writes to one receiving rank, given whole pages of the unsharded `layout`.

    Over all pairs of ranks, each byte that a receiver holds of those pages is written exactly once.
    """
    ours, theirs = sender.kv_heads(layout.kv_heads), receiver.kv_heads(layout.kv_heads)
    shared = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
    copies = sender.copies(layout.kv_heads)
    if not shared or sender.rank % copies != receiver.rank % copies:  # the holders of a head take turns
        return []
    source, target, spans = layout.of(sender), layout.of(receiver), []
    for run in pages:
        first, to, count = (value // layout.page_bytes for value in (run.source, run.target, run.length))
        if ours == theirs:
            size = source.page_bytes
            spans.append(Span(run.region, first * size, to * size, count * size))
            continue
        spans += [
            Span(
                run.region,
                source.offset(first + page, layer, shared.start - ours.start),
                target.offset(to + page, layer, shared.start - theirs.start),
                len(shared) * layout.head_bytes,
            )
            for page in range(count)
            for layer in range(layout.layers)
        ]
    return spans
