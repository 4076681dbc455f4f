"""The pictures of a report. Measured curves are solid, and simulated ones dashed."""

import io
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from pdserve.bench.report.series import Series
from pdserve.bench.results.table import LATENCIES, describe_load, describe_slo, figure

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
MARKERS = "osD^vP"
STAGES = {
    "queue": ("queue", "#E69F00"),
    "prefill": ("prefill", "#0072B2"),
    "other": ("router and network", "#999999"),
    "transfer": ("KV transfer (delays the second token)", "#009E73"),
}
PANELS = ("ttft_ms", "tpot_ms", "max_gap_ms")
BARS_PER_SERIES = 5
NARROW_INCHES = 4.0
LETTERS_PER_INCH = 11
SLO_COLOUR = "#555555"
GROWTH_MARK: Any = {"marker": "x", "markersize": 11, "color": "#222222", "linestyle": ""}
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.markersize": 5,
    "figure.constrained_layout.use": True,
}


def draw_all(series: Sequence[Series], narrow: bool = False) -> dict[str, bytes]:
    """PNGs by name; `narrow` ones are for a phone. A picture that the runs have no data for is left out."""
    pictures = {}
    drawers: dict[str, Callable[[Sequence[Series], bool], Figure | None]] = {
        "attainment": partial(_attainment, "rate", "offered requests/s"),
        "concurrency": partial(_attainment, "concurrency", "requests at a time"),
        "latency": _latency,
        "spread": _spread,
        "stages": _stages,
    }
    with matplotlib.rc_context(STYLE):
        for name, draw in drawers.items():
            if picture := draw(series, narrow):
                picture.savefig(buffer := io.BytesIO(), format="png", dpi=170 if narrow else 130)
                pictures[name] = buffer.getvalue()
    return pictures


def _line_style(index: int, series: Series) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": "--" if series.simulated else "-",
        "markerfacecolor": "white" if series.simulated else COLOURS[index % len(COLOURS)],
    }


def _shorten(text: str, width: int = 60) -> str:
    return text if len(text) <= width else f"{text[: width - 16]}…{text[-15:]}"


def _legend(picture: Figure, series: Sequence[Series], columns: int, judged: Sequence[Series] = ()) -> None:
    """If `judged` is given, only those are listed, each with its limit."""
    shown = [(index, each) for index, each in enumerate(series) if not judged or each in judged]
    handles = [Line2D([], [], **_line_style(index, each)) for index, each in shown]
    names = [_shorten(each.name) + (f": {each.limit}" if judged and each.sweep else "") for _, each in shown]
    if judged and any(run.growth for _, each in shown for run in each.runs):
        handles.append(Line2D([], [], **GROWTH_MARK))
        names.append("the queue was still growing")
    width, height = picture.get_size_inches()
    names = [_wrapped(name, width - 0.6) for name in names]
    columns = 1 if width == NARROW_INCHES else columns if max(map(len, names)) < 48 else columns - 1
    picture.legend(handles, names, loc="outside lower center", ncols=min(columns, len(names)))
    picture.set_size_inches(width, height + 0.22 * sum(name.count("\n") + 1 for name in names) / columns)


def _wrapped(text: str, inches: float) -> str:
    return "\n".join(textwrap.fill(line, int(inches * LETTERS_PER_INCH)) for line in text.splitlines())


def _panels(title: str, narrow: bool) -> tuple[Figure, Iterable[tuple[Axes, str]]]:
    """A panel for each latency: side by side, or stacked."""
    picture = Figure(figsize=(NARROW_INCHES, 7.5) if narrow else (12, 4))
    picture.suptitle(_wrapped(title, picture.get_figwidth() - 0.4))
    grid = (len(PANELS), 1) if narrow else (1, len(PANELS))
    return picture, zip(picture.subplots(*grid), PANELS, strict=True)


def _heading(series: Sequence[Series]) -> str:
    return _shorten("; ".join(dict.fromkeys(each.workload for each in series)), 80)


def _mark_limit(axes: Axes, value: float, text: str, vertical: bool = False) -> None:
    (axes.axvline if vertical else axes.axhline)(value, color=SLO_COLOUR, linestyle=":", linewidth=1.3)
    axes.annotate(
        text,
        (value, 0.02) if vertical else (0.01, value),
        xycoords=("data", "axes fraction") if vertical else ("axes fraction", "data"),
        xytext=(-11, 0) if vertical else (0, 3),
        textcoords="offset points",
        rotation=90 if vertical else 0,
        color=SLO_COLOUR,
        fontsize=9,
    )


def _mark_slos(axes: Axes, series: Sequence[Series], name: str, vertical: bool = False) -> None:
    for limit in {each.slo.limits[name] for each in series if each.slo.limits.get(name)}:
        _mark_limit(axes, limit, f"SLO {limit:g} ms", vertical)


def _scale(axes: Axes, vertical: bool) -> None:
    """Logarithmic where the values span more than a factor of 20, and otherwise from zero."""
    axis = axes.yaxis if vertical else axes.xaxis
    low, high = axis.get_data_interval()
    if 0 < low < high / 20:
        (axes.set_yscale if vertical else axes.set_xscale)("log")
        axis.set_major_locator(LogLocator(subs=(1, 3) if high < 300 * low else (1,)))
        axis.set_minor_formatter(NullFormatter())
    elif 0 < high < np.inf:
        (axes.set_ylim if vertical else axes.set_xlim)(0, high * 1.12)
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))


def _attainment(load: str, x_label: str, series: Sequence[Series], narrow: bool) -> Figure | None:
    """`load` is the field of a run that goes on the x axis. Without an SLO there is nothing to attain."""
    curves = [[run for run in each.runs if getattr(run, load) and each.slo.limits] for each in series]
    judged = [each for each, runs in zip(series, curves, strict=True) if runs]
    if not judged:
        return None
    picture = Figure(figsize=(NARROW_INCHES, 3.8) if narrow else (8, 4.3))
    axes = picture.subplots()
    for index, (each, runs) in enumerate(zip(series, curves, strict=True)):
        style = _line_style(index, each)
        axes.plot([run.load for run in runs], [run.summary.attainment for run in runs], **style)
        for run in runs:
            if interval := run.intervals.get("attainment"):
                axes.plot([run.load] * 2, interval, color=style["color"], marker="_", linewidth=1)
            if run.growth:
                axes.plot(run.load, run.summary.attainment, **GROWTH_MARK)
    for share in {each.slo.attainment for each in judged}:
        _mark_limit(axes, share, f"{share * 100:g}%")
    slos = {describe_slo(each.slo) for each in judged}
    limits = slos.pop() if len(slos) == 1 else "each run under its own SLOs"
    axes.set(xlabel=x_label, ylabel="requests that met the SLOs", ylim=(-0.03, 1.05))
    axes.set_title(_wrapped(f"{_heading(judged)}\n{limits}", picture.get_figwidth() - 0.8))
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(picture, series, 2, judged)
    return picture


def _latency(series: Sequence[Series], narrow: bool) -> Figure:
    picture, panels = _panels(f"Latency against throughput: {_heading(series)}", narrow)
    for axes, name in panels:
        for index, each in enumerate(series):
            runs = [run.summary for run in each.runs if getattr(run.summary, name).p90 is not None]
            latencies = [getattr(summary, name).p90 for summary in runs]
            axes.plot([summary.throughput_rps for summary in runs], latencies, **_line_style(index, each))
        _mark_slos(axes, series, name)
        _scale(axes, vertical=True)
        axes.set(title=LATENCIES[name], xlabel="completed requests/s", ylabel="p90, ms")
        axes.set_xlim(0, max(run.summary.throughput_rps for each in series for run in each.runs) * 1.05 or 1)
    _legend(picture, series, 3)
    return picture


def _spread(series: Sequence[Series], narrow: bool) -> Figure:
    picture, panels = _panels(f"Every request, at each run's best load: {_heading(series)}", narrow)
    for axes, name in panels:
        for index, each in enumerate(series):
            records = [one for one in each.headline.requests if one.status != "ok" or getattr(one, name)]
            values = sorted(getattr(record, name) for record in records if record.status == "ok")
            shares = np.arange(1, len(values) + 1) / max(1, len(records))  # failures keep a curve under 100%
            axes.plot(values, shares, drawstyle="steps-post", **{**_line_style(index, each), "marker": ""})
        _mark_slos(axes, series, name, vertical=True)
        _scale(axes, vertical=False)
        axes.set(title=LATENCIES[name], xlabel="ms", ylabel="requests within", ylim=(0, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(picture, series, 3)
    return picture


def _stages(series: Sequence[Series], narrow: bool) -> Figure | None:
    """Shares rather than lengths, since one overloaded run would flatten every other bar."""
    bars = []
    for each in series:
        runs = [run for run in each.runs if run.summary.stages_ms]
        picks = np.unique(np.linspace(0, len(runs) - 1, min(len(runs), BARS_PER_SERIES)).round())
        for run in (runs[int(pick)] for pick in picks):
            name = f"{_shorten(each.name, 32 if narrow else 60)}, {describe_load(run)}"
            bars.append((name, run.summary.stages_ms or {}))
    if not bars:
        return None
    picture = Figure(figsize=(NARROW_INCHES, 2 + 0.5 * len(bars)) if narrow else (11, 1.6 + 0.36 * len(bars)))
    axes = picture.subplots()
    totals = np.array([sum(stages.values()) or 1.0 for _, stages in bars])
    left, thickness = np.zeros(len(bars)), 0.48 if narrow else 0.72
    for stage, (title, colour) in STAGES.items():
        times = np.array([stages.get(stage, 0.0) for _, stages in bars])
        shares = times / totals
        drawn = axes.barh(range(len(bars)), shares, left=left, color=colour, label=title, height=thickness)
        texts = [
            figure(ms) if share > (0.15 if narrow else 0.05) else ""
            for ms, share in zip(times, shares, strict=True)
        ]
        axes.bar_label(drawn, texts, label_type="center", color="white", fontsize=9, fontweight="bold")
        left += shares
    for row, total in enumerate(totals):
        axes.text(1.01, row, f"{figure(total)} ms", va="center")
    if narrow:  # names go above their bars
        axes.set_yticks([])
        for row, (name, _) in enumerate(bars):
            axes.text(0.01, row - 0.3, name, fontsize=9, in_layout=False)
    else:
        axes.set_yticks(range(len(bars)), [textwrap.fill(name, 48) for name, _ in bars], fontsize=9)
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.5, -0.7 if narrow else -0.5))
    axes.set_title(
        _wrapped("Where TTFT went, and the transfer after it (means, ms)", picture.get_figwidth() - 0.8)
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=False)
    picture.legend(loc="outside lower center", ncols=1 if narrow else len(STAGES))
    return picture
