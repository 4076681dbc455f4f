"""Production traces: Mooncake's JSON Lines and Azure's CSV."""

import contextlib
import csv
import io
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pdserve.bench.workload.config import MAX_TOKENS
from pdserve.bench.workload.files import json_objects, looks_like_json, read_text
from pdserve.bench.workload.shape import ConversationShape, Piece, TurnShape
from pdserve.common.errors import UsageError

MOONCAKE_BLOCK = 512  # tokens that one hash id stands for
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length")
HEADER_SEARCH_LINES = 50

# A group of exactly three digits can only be thousands, as counts are integers; "1.000" might be either.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s]\d{3})+")
_STAMP = re.compile(r"(\d{1,4})[/.-](\d\d?)[/.-](\d{1,4})[ T](\d\d?)(:\d\d:\d\d.*)")


class _Row(NamedTuple):
    seconds: float
    input_len: int
    output_len: int
    blocks: list[int | str]


def read_trace(path: str) -> list[ConversationShape]:
    """A trace's requests in order of arrival, the first at time 0."""
    text = read_text(path)
    reader = _mooncake_rows if looks_like_json(text) else _azure_rows
    rows = sorted(reader(path, text), key=lambda row: row.seconds)
    if not rows:
        raise UsageError(f"{path} has no requests: give a Mooncake or Azure trace")
    fresh = itertools.count()
    keys: dict[int | str, int] = defaultdict(lambda: next(fresh))
    conversations = []
    for row in rows:
        pieces, left = [], row.input_len
        for block in row.blocks:
            pieces.append(Piece(keys[block], min(left, MOONCAKE_BLOCK)))
            left -= pieces[-1].tokens
        if left:
            pieces.append(Piece(next(fresh), left))
        turn = TurnShape(tuple(pieces), row.output_len)
        conversations.append(ConversationShape((turn,), round(row.seconds - rows[0].seconds, 6)))
    return conversations


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _count(place: str, name: str, value: object) -> int:
    """A length. Traces record replies of no tokens; a server is asked for at least one."""
    text = str(value).strip().removeprefix("'")
    if isinstance(value, str) and _GROUPED.fullmatch(text):
        if re.fullmatch(r"\d+\.000", text):
            raise UsageError(f"{place}: {name} {text!r} is ambiguous: write it without separators")
        text = re.sub(r"\D", "", text)
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not (0 <= number <= MAX_TOKENS and number.is_integer()):
        raise UsageError(f"{place}: {name} is {value!r:.40}: give a whole number from 0 to {MAX_TOKENS:,}")
    return max(1, int(number))


def _mooncake_rows(path: str, text: str) -> Iterator[_Row]:
    for place, item in json_objects(path, text):
        fields: dict[str, Any] = {_plain(name): value for name, value in item.items()}
        missing = [name for name in MOONCAKE_FIELDS if fields.get(_plain(name)) is None]
        if missing:
            hint = "use --sharegpt for this file" if "conversations" in fields else "a Mooncake trace has it"
            raise UsageError(f"{place} has no {missing[0]}: {hint}")
        try:
            milliseconds = float(str(fields["timestamp"]))
        except ValueError:
            milliseconds = math.nan
        if not math.isfinite(milliseconds):
            raise UsageError(f"{place}: timestamp is {fields['timestamp']!r:.40}: give milliseconds")
        input_len = _count(place, "input_length", fields["inputlength"])
        blocks = fields.get("hashids") or []
        if not isinstance(blocks, list) or not all(isinstance(block, int | float | str) for block in blocks):
            raise UsageError(f"{place}: hash_ids is not a list of ids: give one for each 512 tokens")
        if len(blocks) > math.ceil(input_len / MOONCAKE_BLOCK):
            raise UsageError(
                f"{place} has {len(blocks)} hash_ids for {input_len} tokens: give one for each 512 tokens"
            )
        output_len = _count(place, "output_length", fields["outputlength"])
        yield _Row(milliseconds / 1000, input_len, output_len, blocks)


def _find_header(path: str, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the column names. Titles may come above it."""
    wanted = {_plain(name) for name in AZURE_COLUMNS}
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        for delimiter in ",;\t|":
            names = [_plain(name) for name in line.split(delimiter)]
            if wanted <= set(names):
                return number, delimiter, names
    raise UsageError(
        f"{path} is not a trace: give JSON Lines with {', '.join(MOONCAKE_FIELDS)}, "
        f"or CSV with the columns {', '.join(AZURE_COLUMNS)}"
    )


def _azure_rows(path: str, text: str) -> Iterator[_Row]:
    lines = text.split("\n", HEADER_SEARCH_LINES)
    header, delimiter, names = _find_header(path, lines)
    columns = [names.index(_plain(name)) for name in AZURE_COLUMNS]
    body = io.StringIO("\n".join(lines[header + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            place = f"{path}, line {header + 1 + reader.line_num}"
            cells = [cell.strip().strip("\x1a") for cell in row]
            if not any(cells) or cells[0].startswith(("# ", "```")):
                continue
            if len(cells) <= max(columns) or any(cells[len(names) :]):
                raise UsageError(
                    f"{place} has {len(cells)} cells under {len(names)} headings: fix or remove that line"
                )
            stamp, input_len, output_len = (cells[column] for column in columns)
            if _plain(stamp) == "timestamp":  # the header again, where two files were joined
                continue
            yield _Row(
                _timestamp(place, stamp),
                _count(place, "ContextTokens", input_len),
                _count(place, "GeneratedTokens", output_len),
                [],
            )
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {header + 1 + reader.line_num} is not CSV ({error}): fix it"
        ) from None


def _timestamp(place: str, stamp: str) -> float:
    """A time without seconds is refused: a spreadsheet has rounded it, and the arrivals are lost."""
    problem = "write it like 2023-11-16 18:15:46.680"
    if parts := _STAMP.fullmatch(" ".join(stamp.split())):
        year, month, day = map(int, parts.group(1, 2, 3))
        if day > 31:  # the year comes last
            year, (month, day) = day, sorted((year, month))
            if month != day <= 12:
                raise UsageError(f"{place}: TIMESTAMP {stamp!r:.40} may be day or month first: {problem}")
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(f"{year}-{month:02}-{day:02} {parts[4]:0>2}{parts[5]}")
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise UsageError(f"{place}: TIMESTAMP is {stamp!r:.40}: {problem}")
