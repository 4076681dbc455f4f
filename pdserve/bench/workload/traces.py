"""Production traces, as JSON Lines or CSV: Mooncake's and aiperf's, Bailian's, Azure's and BurstGPT's."""

import contextlib
import csv
import functools
import io
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from pdserve.bench.workload.config import MAX_TOKENS
from pdserve.bench.workload.files import json_objects, looks_like_json, read_text
from pdserve.bench.workload.shape import ConversationShape, Piece, TurnShape
from pdserve.bench.workload.timestamps import Stamp, seconds_from_first
from pdserve.common.errors import UsageError

HEADER_SEARCH_LINES = 50

# A group of exactly three digits can only be thousands, as counts are integers; "1.000" might be either.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+")


class _Format(NamedTuple):
    time: str
    input: str
    output: str
    unit: str | None  # of timestamps that are numbers
    block_size: int = 512  # tokens that one hash id stands for


MOONCAKE = _Format("timestamp", "input_length", "output_length", "ms")  # aiperf's too
BAILIAN = MOONCAKE._replace(unit="s", block_size=16)
AZURE = _Format("TIMESTAMP", "ContextTokens", "GeneratedTokens", None)
BURSTGPT = _Format("Timestamp", "Request tokens", "Response tokens", "s")

Fields = dict[str, Any]  # by `_plain` name


class _Row(NamedTuple):
    stamp: Stamp  # its text is empty if the row has none
    pieces: tuple[Piece, ...]
    output_len: int
    session: str | None
    delay: float  # seconds from the previous reply of its session


def read_trace(
    path: str,
    time_unit: str | None = None,
    block_size: int | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> list[ConversationShape]:
    """A trace's conversations in order of arrival, the first at time 0. `note` is told of doubts."""
    text = read_text(path)
    items = _json_items(path, text) if looks_like_json(text) else _csv_items(path, text)
    if (first := next(items, None)) is None:
        raise UsageError(f"{path} has no requests: give a trace with one on each line")
    layout = _format_of(first[1]) or MOONCAKE
    reader = _RowReader(layout, block_size or layout.block_size)
    rows = [row for place, fields in itertools.chain([first], items) if (row := reader.read(place, fields))]
    if not rows:
        raise UsageError(f"{path} has only requests that failed: give another part of the trace")
    if reader.failed:
        note(f"{reader.failed:,} requests of the trace had failed, with no reply, and were left out.")
    stamps = [row.stamp for row in rows if row.stamp.text]
    times = iter(seconds_from_first(stamps, layout.time, time_unit, layout.unit, note) if stamps else ())
    sessions: dict[object, list[tuple[float | None, _Row]]] = defaultdict(list)
    for number, row in enumerate(rows):
        turns = sessions[row.session or number]
        if not (row.stamp.text or turns) and (stamps or layout != MOONCAKE):
            raise UsageError(f"{row.stamp.place} has no {layout.time}: fix or remove that line")
        turns.append((next(times) if row.stamp.text else None, row))
    return sorted(map(_conversation, sessions.values()), key=lambda conversation: conversation.at)


def _conversation(rows: list[tuple[float | None, _Row]]) -> ConversationShape:
    """As in aiperf, a session's row gives only what its turn adds to the earlier prompts and replies."""
    if all(at is not None for at, _ in rows):
        rows.sort(key=lambda each: each[0] or 0)
    start = rows[0][0] or 0.0
    turns = (
        TurnShape(row.pieces, row.output_len, row.delay if number else 0.0, not_before=(at or start) - start)
        for number, (at, row) in enumerate(rows)
    )
    return ConversationShape(tuple(turns), start)


@functools.lru_cache(256)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _format_of(names: Collection[str]) -> _Format | None:
    for layout in (BAILIAN if "chatid" in names else MOONCAKE, AZURE, BURSTGPT):
        if _plain(layout.input) in names and _plain(layout.output) in names:
            return layout
    return None


def _text(value: object) -> str:
    """Spreadsheets mark text with a leading apostrophe."""
    return "" if value is None else " ".join(str(value).split()).removeprefix("'")


def _count(place: str, name: str, value: object) -> int:
    text = _text(value)
    if isinstance(value, str) and _GROUPED.fullmatch(text):
        if re.fullmatch(r"\d+\.000", text):
            raise UsageError(f"{place}: {name} {text!r} is ambiguous: write it without separators")
        text = re.sub(r"\D", "", text)
    number = _number(text)
    if not (0 <= number <= MAX_TOKENS and number.is_integer()):
        raise UsageError(f"{place}: {name} is {value!r:.40}: give a whole number from 0 to {MAX_TOKENS:,}")
    return int(number)


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


class _RowReader:
    def __init__(self, layout: _Format, block_size: int) -> None:
        self.failed = 0
        self._layout, self._block_size = layout, block_size
        self._fresh = itertools.count()
        self._blocks: dict[object, Piece] = defaultdict(lambda: Piece(next(self._fresh), block_size))

    def read(self, place: str, fields: Fields) -> _Row | None:
        layout = self._layout
        for name in (layout.input, layout.output):
            if fields.get(_plain(name)) is None:
                hint = (
                    "use --sharegpt for this file" if "conversations" in fields else "every request needs it"
                )
                raise UsageError(f"{place} has no {name}: {hint}")
        input_len, output_len = (_count(place, n, fields[_plain(n)]) for n in (layout.input, layout.output))
        if layout == BURSTGPT and not output_len:
            self.failed += 1
            return None
        delay = _number(_text(fields.get("delay")) or "0")
        if not 0 <= delay < math.inf:
            raise UsageError(f"{place}: delay is {fields['delay']!r:.40}: give milliseconds")
        # The rows of the other formats count the whole prompt, earlier turns included, as this mode does.
        adds_up = layout == MOONCAKE and not _text(fields.get("contextmode")).startswith("message_array")
        session = _text(fields.get("sessionid")) if adds_up else ""
        # Traces record prompts and replies of no tokens; a server needs at least one of each.
        pieces = self._pieces(place, max(1, input_len), fields.get("hashids") or [])
        stamp = Stamp(place, _text(fields.get("timestamp")))
        return _Row(stamp, pieces, max(1, output_len), session or None, delay / 1000)

    def _pieces(self, place: str, length: int, blocks: object) -> tuple[Piece, ...]:
        size = self._block_size
        if isinstance(blocks, str):  # a list in a cell of a CSV file
            with contextlib.suppress(ValueError, RecursionError):
                blocks = json.loads(blocks)
        if not isinstance(blocks, list) or not all(isinstance(block, int | float | str) for block in blocks):
            raise UsageError(f"{place}: hash_ids is not a list of ids: give one for each {size} tokens")
        if len(blocks) > math.ceil(length / size):
            raise UsageError(
                f"{place} has {len(blocks)} hash_ids for {length} tokens, but each stands for {size}: "
                "give their size with --trace-block-size"
            )
        pieces = [self._blocks[block] for block in blocks]
        left = length - size * len(pieces)
        if left < 0:
            pieces[-1] = Piece(pieces[-1].key, size + left)
        elif left:
            pieces.append(Piece(next(self._fresh), left))
        return tuple(pieces)


def _json_items(path: str, text: str) -> Iterator[tuple[str, Fields]]:
    for place, item in json_objects(path, text):
        yield place, {_plain(name): value for name, value in item.items()}


def _find_header(path: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names. Titles may come above it."""
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in line.split(delimiter)]
            if _format_of(names):
                return number, delimiter, names
    choices = "; or ".join(", ".join(layout[:3]) for layout in (MOONCAKE, AZURE, BURSTGPT))
    raise UsageError(f"{path} is not a trace: give JSON Lines or CSV with {choices}")


def _csv_items(path: str, text: str) -> Iterator[tuple[str, Fields]]:
    lines = text.split("\n", HEADER_SEARCH_LINES)
    header, delimiter, names = _find_header(path, lines)
    needed = max(names.index(name) for name in map(_plain, (_format_of(names) or AZURE)[:3]) if name in names)
    body = io.StringIO("\n".join(lines[header + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            place = f"{path}, line {header + 1 + reader.line_num}"
            cells = [cell.strip().strip("\x1a") for cell in row]
            if not any(cells) or cells[0].startswith(("# ", "```")):
                continue
            if len(cells) <= needed or any(cells[len(names) :]):
                raise UsageError(
                    f"{place} has {len(cells)} cells under {len(names)} headings: fix or remove that line"
                )
            if _plain(cells[needed]) != names[needed]:  # else it is the header again, where files were joined
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {header + 1 + reader.line_num} is not CSV ({error}): fix it"
        ) from None
