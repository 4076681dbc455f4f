"""From pages to byte ranges."""

from collections.abc import Sequence
from typing import NamedTuple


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
