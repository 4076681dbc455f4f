"""A trace's timestamps, whether dates or numbers, as seconds from the first."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

from pdserve.common.errors import UsageError

UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": 86400.0}
EPOCH_SECONDS = (1e9, 4e9)  # the years 2001 to 2096
DOUBTFUL_RATE = 20  # requests/s; a trace in seconds that is read as milliseconds has more
IMPOSSIBLE_RATE = 200
HOW_TO_WRITE = "write it like 2023-11-16 18:15:46.680"

# What a comma means is decided for the whole column, by the values in which it cannot be mistaken.
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?")
_DECIMAL_COMMA = re.compile(r"(0|\d{4,}|.*[.' ]\d{3}),\d+|\d+,(\d\d?|\d{4,})|\d,\d+[eE].*")
_THOUSANDS_COMMA = re.compile(r"[\d,]+\.\d+|\d+(,\d{3}){2,}")
_THOUSANDS_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_DATE_LIKE = re.compile(r"\d[-/:T]\d")
_HAS_SECONDS = re.compile(r"(?<![\d:+-])\d\d?:\d\d:\d\d|\dT\d{6}")
_YEAR_LAST = re.compile(r"(?<![\d/.:-])(\d\d?)([/.-]) ?(\d\d?)\2 ?\d{2,4}\b")
_NO_DATE = datetime(4, 1, 1)


class Stamp(NamedTuple):
    place: str  # for error messages
    text: str

    def error(self, name: str, problem: str) -> UsageError:
        return UsageError(f"{self.place}: {name} {self.text!r:.40} {problem}")


def seconds_from_first(
    stamps: Sequence[Stamp], name: str, unit: str | None, usual_unit: str | None, note: Callable[[str], None]
) -> list[float]:
    """`name` is their column, `unit` what the user said of numbers, and `usual_unit` what the format says."""
    if not any(_DATE_LIKE.search(stamp.text) for stamp in stamps):
        values = _numbers(stamps, name)
        unit = unit or _epoch_unit(min(values)) or _usual_unit(stamps[0], values, name, usual_unit, note)
    else:
        values, unit = _dates(stamps, name), "s"
    return _from_first(values, UNITS[unit])


def _from_first(values: Sequence[float], scale: float = 1.0) -> list[float]:
    first = min(values)
    return [round((value - first) * scale, 6) for value in values]


def _numbers(stamps: Sequence[Stamp], name: str) -> list[float]:
    is_decimal = any(_DECIMAL_COMMA.fullmatch(stamp.text) for stamp in stamps)
    is_thousands = any(_THOUSANDS_COMMA.fullmatch(stamp.text) for stamp in stamps if not is_decimal)
    separators = re.compile(rf"(?<=\d)[{'.' if is_decimal else ','}' ](?=\d{{3}}(\D|$))")
    values = []
    for stamp in stamps:
        text = separators.sub("", stamp.text).replace(",", ".")
        value = float(text) if _NUMBER.fullmatch(text) else math.nan
        if not math.isfinite(value):
            raise stamp.error(name, "is not a number or a date: write it like 1234.5")
        if "," in stamp.text and not (is_decimal or is_thousands):
            raise stamp.error(name, "is ambiguous: write it with no comma, like 1234.5")
        if value > EPOCH_SECONDS[0] and re.fullmatch(r"\d[.,]\d{1,5}E\+\d+", stamp.text):
            raise stamp.error(name, "has been rounded by a spreadsheet: export it with all its digits")
        values.append(value)
    if not is_decimal:
        _refuse_thousands_points(stamps, values, name)
    return values


def _refuse_thousands_points(stamps: Sequence[Stamp], values: list[float], name: str) -> None:
    """In `185`, `1.214` the point marks thousands, if only that reading puts the rows in order."""
    pointed = [stamp for stamp in stamps if "." in stamp.text]
    if pointed and values != sorted(values) and all(_THOUSANDS_POINT.fullmatch(e.text) for e in pointed):
        whole = [value * (1000 if "." in e.text else 1) for e, value in zip(stamps, values, strict=True)]
        if whole == sorted(whole):
            raise pointed[0].error(name, "is ambiguous: write it with no thousands separator, like 1234")


def _epoch_unit(first: float) -> str | None:
    low, high = EPOCH_SECONDS
    return next((unit for unit in ("s", "ms", "us", "ns") if low <= first * UNITS[unit] < high), None)


def _usual_unit(
    first: Stamp, values: Sequence[float], name: str, unit: str | None, note: Callable[[str], None]
) -> str:
    if unit is None:
        raise first.error(
            name, "has no unit: add --trace-time-unit s or ms, or days for a spreadsheet's dates"
        )
    span = (max(values) - min(values)) * UNITS[unit]
    rate = (len(values) - 1) / span if span else 0
    has_fractions = not all(value.is_integer() for value in values)  # milliseconds are mostly whole
    if unit == "ms" and rate and (rate > DOUBTFUL_RATE or has_fractions):
        doubt = (
            f"read as milliseconds, the trace's timestamps give {len(values):,} requests in {span:.3g} s. "
            "If they are seconds, add --trace-time-unit s; if not, --trace-time-unit ms"
        )
        if rate > IMPOSSIBLE_RATE and has_fractions:
            raise UsageError(doubt)
        note(f"R{doubt[1:]}.")
    return unit


def _dates(stamps: Sequence[Stamp], name: str) -> list[float]:
    """A date such as 03/02/2024 is read as the file's other dates are written."""
    zones: set[str] = set()
    day_first, ambiguous = set(), {}
    for index, stamp in enumerate(stamps):
        if date := _YEAR_LAST.search(stamp.text):
            first, second = int(date[1]), int(date[3])
            if max(first, second) > 12:
                day_first.add(first > 12)
            elif first != second:
                ambiguous[index] = stamp
    values = [_date(stamp, name, day_first == {True}, zones) for stamp in stamps]
    if len(zones) > 1:
        raise UsageError(
            f"the trace mixes the time zones {', '.join(sorted(zones))}: write offsets, as -08:00"
        )
    if ambiguous and len(day_first) != 1:
        others = [
            _date(ambiguous[n], name, True, zones) if n in ambiguous else v for n, v in enumerate(values)
        ]
        # Within one day, both readings give the same arrivals.
        if not all(abs(a - b) < 1e-3 for a, b in zip(_from_first(values), _from_first(others), strict=True)):
            raise next(iter(ambiguous.values())).error(name, f"may be day or month first: {HOW_TO_WRITE}")
    return values


def _date(stamp: Stamp, name: str, day_first: bool, zones: set[str]) -> float:
    """Adds to `zones` a name such as PST, whose offset is unknown, and matters only if there are two."""

    def offset_of(zone: str | None, offset: int | None) -> int:
        if zone:
            zones.add(zone if offset is None else "UTC")
        return offset or 0

    if not _HAS_SECONDS.search(stamp.text):  # a spreadsheet has rounded it, and the arrivals are lost
        raise stamp.error(name, f"is not a date with seconds: {HOW_TO_WRITE}")
    with contextlib.suppress(ValueError):  # fifty times as fast as dateutil, and traces have millions of rows
        moment = datetime.fromisoformat(stamp.text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    # dateutil would take `UTC+1` for an hour behind UTC, as POSIX does.
    text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", stamp.text)
    day_first = day_first and bool(_YEAR_LAST.search(text))
    with contextlib.suppress(ValueError, OverflowError):
        moment = parser.parse(text, default=_NO_DATE, dayfirst=day_first, tzinfos=offset_of)
        if moment.year != _NO_DATE.year:
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise stamp.error(name, f"is not a date: {HOW_TO_WRITE}")
