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


def plan_parts(
    region: str, page_bytes: int, part: range, sources: Sequence[int], targets: Sequence[int]
) -> list[Span]:
    """Like `plan_pages`, for the same bytes of each page."""
    if len(part) == page_bytes:
        return plan_pages(region, page_bytes, sources, targets)
    return [
        Span(region, source * page_bytes + part.start, target * page_bytes + part.start, len(part))
        for source, target in zip(sources, targets, strict=True)
    ]


def plan_ranks(layout: KVLayout, sender: Shard, receiver: Shard, runs: Sequence[Span]) -> list[Span]:
    """What one sending rank writes to one receiving rank, given complete layers of the unsharded `layout`.

    Over all pairs of ranks, each byte of a receiver's shard of those layers is written exactly once.
    """
    ours, theirs = sender.kv_heads(layout.kv_heads), receiver.kv_heads(layout.kv_heads)
    shared = range(max(ours.start, theirs.start), min(ours.stop, theirs.stop))
    copies = sender.copies(layout.kv_heads)
    if not shared or sender.rank % copies != receiver.rank % copies:  # a head's replicas share the work
        return []
    head, spans = layout.head_bytes, []
    unsharded, source, target = layout.kv_heads * head, len(ours) * head, len(theirs) * head  # a page's layer
    for run in runs:
        first, to, count = run.source // unsharded, run.target // unsharded, run.length // unsharded
        if ours == theirs:
            spans.append(Span(run.region, first * source, to * target, count * source))
            continue
        spans += [
            Span(
                run.region,
                (first + layer) * source + (shared.start - ours.start) * head,
                (to + layer) * target + (shared.start - theirs.start) * head,
                len(shared) * head,
            )
            for layer in range(count)
        ]
    return spans
