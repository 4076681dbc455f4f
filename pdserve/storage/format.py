"""How a cache entry is stored, so that a worker of any parallel layout can read what any other wrote.

An entry's bytes are those of a worker with one rank, region after region, and its name is its page hash and
its kind. If one rank has all of those bytes, the object of that name holds them. Otherwise each rank stores
its byte ranges as a *part*, and the object is a *manifest* that lists the ranges of every part.

An object starts with a header: the format's version, and a checksum of the object's name and contents.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import xxhash

from pdserve.common.hashing import CacheEntry
from pdserve.common.layout import PoolLayout, Shard
from pdserve.common.system.memory import KV_REGION
from pdserve.transfer.plan import PageMove, Span, plan_ranks

VERSION = 1  # raise it also when a page's bytes change their meaning, since entries outlive an upgrade
MAGIC = b"pdserve-kv"
HEADER = struct.Struct("<10sH?3xQ16s24x")  # magic, version, whether it is a manifest, length, checksum

Ranges = tuple[tuple[int, int], ...]  # offsets and lengths within an entry, ascending


class DamagedEntry(OSError):
    pass


class EntryPlan(NamedTuple):
    """One rank's work on one kind of entry. A rank's offsets count through the entry's pages in turn."""

    group: int | None
    size: int  # of the whole entry
    reads: list[Span]  # from the entry to the rank
    writes: list[Span]  # from the rank to the entry, ascending there; none if a replica writes these bytes
    manifest: list[Ranges]  # only for the rank that writes it


def entry_name(entry: CacheEntry) -> str:
    return f"{entry.hash.hex()}-{'s' if entry.group is None else entry.group}"


def part_name(name: str, ranges: Ranges) -> str:
    return f"{name}.{xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode(ranges))}"


def entry_of(name: str) -> str:
    """The name of the entry that an object belongs to."""
    return name.partition(".")[0]


def ranges_of(writes: Iterable[Span]) -> Ranges:
    ranges: list[tuple[int, int]] = []
    for span in writes:
        start, length = ranges.pop() if ranges and sum(ranges[-1]) == span.target else (span.target, 0)
        ranges.append((start, length + span.length))
    return tuple(ranges)


def plan_entries(layouts: Mapping[str, PoolLayout], shards: Sequence[Shard]) -> list[list[EntryPlan]]:
    """By rank, a plan for each kind of entry. Storage is treated as a peer with one rank."""
    kv, plans = layouts[KV_REGION], [list[EntryPlan]() for _ in shards]
    for group in [*range(len(kv.groups)), *([None] if kv.state else [])]:
        size, reads, writes = 0, [list[Span]() for _ in shards], [list[Span]() for _ in shards]
        for region, layout in sorted(layouts.items()):
            if (not layout.state) if group is None else group >= len(layout.groups):
                continue
            pages = range(1 << 30) if group is None else [0]
            move = PageMove(region, group, pages, pages)
            for rank, shard in enumerate(shards):
                inward, outward = (
                    plan_ranks(layout, Shard(), shard, move),
                    plan_ranks(layout, shard, Shard(), move),
                )
                reads[rank] += [span._replace(source=size + span.source) for span in inward]
                writes[rank] += [span._replace(target=size + span.target) for span in outward]
            size += layout.handoff_bytes(()) if group is None else layout.groups[group].page_bytes
        writes = [sorted(each, key=lambda span: span.target) for each in writes]
        parts = [ranges_of(each) for each in writes if each]
        for rank, own in enumerate(plans):
            manifest = parts if not rank and parts != [((0, size),)] else []
            own.append(EntryPlan(group, size, reads[rank], writes[rank], manifest))
    return plans


def reads_from_part(reads: Sequence[Span], ranges: Ranges) -> Iterator[Span]:
    """Those bytes of `reads` that a part has, with sources that count from the start of the part."""
    before = 0
    for start, length in ranges:
        for span in reads:
            first, end = max(start, span.source), min(start + length, span.source + span.length)
            if first < end:
                yield Span(
                    span.region, before + first - start, span.target + first - span.source, end - first
                )
        before += length


def read_manifest(contents: memoryview) -> list[Ranges]:
    try:
        return msgspec.msgpack.decode(contents, type=list[Ranges])
    except msgspec.DecodeError:
        raise DamagedEntry("its list of parts cannot be read") from None


def seal(name: str, whole: memoryview, is_manifest: bool = False) -> None:
    """Fill in the header, for which `whole` has room before the contents."""
    contents = whole[HEADER.size :]
    HEADER.pack_into(
        whole, 0, MAGIC, VERSION, is_manifest, len(contents), _checksum(name, is_manifest, contents)
    )


def unseal(name: str, whole: memoryview) -> tuple[memoryview, bool]:
    """An object's contents, and whether it is a manifest."""
    if len(whole) < HEADER.size:
        raise DamagedEntry("it is cut short")
    (magic, version, is_manifest, length, checksum), contents = (
        HEADER.unpack_from(whole),
        whole[HEADER.size :],
    )
    if (magic, version) != (MAGIC, VERSION):
        raise DamagedEntry(f"it is not in version {VERSION} of the format")
    if length != len(contents):
        raise DamagedEntry(f"it has {len(contents)} of {length} bytes")
    if checksum != _checksum(name, is_manifest, contents):
        raise DamagedEntry("its checksum is wrong")
    return contents, is_manifest


def _checksum(name: str, is_manifest: bool, contents: memoryview) -> bytes:
    hasher = xxhash.xxh3_128(f"{name}/{is_manifest:d}/".encode())
    hasher.update(contents)  # unlike the one-call form, this releases the GIL
    return hasher.digest()
