"""The pictures of a report. Measured curves are solid, and simulated ones dashed."""

import io
import textwrap
from collections.abc import Sequence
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
SLO_COLOUR = "#555555"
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


def draw_all(series: Sequence[Series]) -> dict[str, bytes]:
    """PNGs by name. A picture that the runs have no data for is left out."""
    pictures = {}
    drawers = {"attainment": _attainment, "latency": _latency, "spread": _spread, "stages": _stages}
    with matplotlib.rc_context(STYLE):
        for name, draw in drawers.items():
            if picture := draw(series):
                picture.savefig(buffer := io.BytesIO(), format="png", dpi=130)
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


def _legend(picture: Figure, series: Sequence[Series], columns: int, with_limit: bool = False) -> None:
    handles = [Line2D([], [], **_line_style(index, each)) for index, each in enumerate(series)]
    names = [
        _shorten(each.name) + (f": {figure(each.max_rate)}/s" if with_limit and each.max_rate else "")
        for each in series
    ]
    columns = columns if max(map(len, names)) < 48 else columns - 1
    picture.legend(handles, names, loc="outside lower center", ncols=min(columns, len(series)))
    width, height = picture.get_size_inches()
    picture.set_size_inches(width, height + 0.22 * len(series) / columns)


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


def _attainment(series: Sequence[Series]) -> Figure | None:
    if not any(run.rate for each in series for run in each.runs):
        return None
    picture = Figure(figsize=(8, 4.3))
    axes = picture.subplots()
    for index, each in enumerate(series):
        runs = [run for run in each.runs if run.rate]
        rates, shares = [run.rate or 0 for run in runs], [run.summary.attainment for run in runs]
        axes.plot(rates, shares, **_line_style(index, each))
    for share in {each.slo.attainment for each in series}:
        _mark_limit(axes, share, f"{share * 100:g}%")
    slos = {describe_slo(each.slo) for each in series}
    limits = slos.pop() if len(slos) == 1 else "each run under its own SLOs"
    axes.set(xlabel="offered requests/s", ylabel="requests that met the SLOs", ylim=(-0.03, 1.05))
    axes.set_title(f"{_heading(series)}\n{limits}")
    axes.set_xlim(left=0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(picture, series, 2, with_limit=True)
    return picture


def _latency(series: Sequence[Series]) -> Figure:
    picture = Figure(figsize=(12, 4))
    for axes, name in zip(picture.subplots(1, len(PANELS)), PANELS, strict=True):
        for index, each in enumerate(series):
            runs = [run.summary for run in each.runs if getattr(run.summary, name).p90 is not None]
            latencies = [getattr(summary, name).p90 for summary in runs]
            axes.plot([summary.throughput_rps for summary in runs], latencies, **_line_style(index, each))
        _mark_slos(axes, series, name)
        _scale(axes, vertical=True)
        axes.set(title=LATENCIES[name], xlabel="completed requests/s", ylabel="p90, ms")
        axes.set_xlim(0, max(run.summary.throughput_rps for each in series for run in each.runs) * 1.05 or 1)
    picture.suptitle(f"Latency against throughput: {_heading(series)}")
    _legend(picture, series, 3)
    return picture


def _spread(series: Sequence[Series]) -> Figure:
    picture = Figure(figsize=(12, 4))
    for axes, name in zip(picture.subplots(1, len(PANELS)), PANELS, strict=True):
        for index, each in enumerate(series):
            records = [one for one in each.headline.requests if one.status != "ok" or getattr(one, name)]
            values = sorted(getattr(record, name) for record in records if record.status == "ok")
            shares = np.arange(1, len(values) + 1) / max(1, len(records))  # failures keep a curve under 100%
            axes.plot(values, shares, drawstyle="steps-post", **{**_line_style(index, each), "marker": ""})
        _mark_slos(axes, series, name, vertical=True)
        _scale(axes, vertical=False)
        axes.set(title=LATENCIES[name], xlabel="ms", ylabel="requests within", ylim=(0, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    picture.suptitle(f"Every request, at each run's best load: {_heading(series)}")
    _legend(picture, series, 3)
    return picture


def _stages(series: Sequence[Series]) -> Figure | None:
    """Shares rather than lengths, since one overloaded run would flatten every other bar."""
    bars = []
    for each in series:
        runs = [run for run in each.runs if run.summary.stages_ms]
        picks = np.unique(np.linspace(0, len(runs) - 1, min(len(runs), BARS_PER_SERIES)).round())
        for run in (runs[int(pick)] for pick in picks):
            name = textwrap.fill(f"{_shorten(each.name)}, {describe_load(run)}", 48)
            bars.append((name, run.summary.stages_ms or {}))
    if not bars:
        return None
    picture = Figure(figsize=(11, 1.6 + 0.36 * len(bars)))
    axes = picture.subplots()
    totals = np.array([sum(stages.values()) or 1.0 for _, stages in bars])
    left = np.zeros(len(bars))
    for stage, (title, colour) in STAGES.items():
        times = np.array([stages.get(stage, 0.0) for _, stages in bars])
        shares = times / totals
        drawn = axes.barh(range(len(bars)), shares, left=left, color=colour, label=title, height=0.72)
        texts = [figure(ms) if share > 0.05 else "" for ms, share in zip(times, shares, strict=True)]
        axes.bar_label(drawn, texts, label_type="center", color="white", fontsize=9, fontweight="bold")
        left += shares
    for row, total in enumerate(totals):
        axes.text(1.01, row, f"{figure(total)} ms", va="center")
    axes.set_yticks(range(len(bars)), [name for name, _ in bars], fontsize=9)
    axes.set(xlim=(0, 1), ylim=(len(bars) - 0.5, -0.5))
    axes.set_title("Where TTFT went, and the transfer after it (means, ms)")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(visible=False)
    picture.legend(loc="outside lower center", ncols=len(STAGES))
    return picture
