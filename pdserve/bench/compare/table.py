"""A comparison as text. Every row is printed, and those that pdserve loses are marked."""

import shlex

from pdserve.bench.compare.format import CompareResult, PowerUse, SideResult, SweepOutcome
from pdserve.bench.results.table import figure
from pdserve.common.system.console import new_table, plain_console, printable


def _power(use: PowerUse | None) -> str:
    return f"{figure(use.watts)} W, {figure(use.sm_mhz)} MHz" if use else "-"


def _ratio(ratio: float | None) -> str:
    if ratio is None:
        return "-"
    return f"{ratio:.3f}" + (" slower" if ratio < 1 else "")


def _print_suite(result: CompareResult) -> None:
    sides, has_power = result.sides, result.machine.card is not None
    table = new_table(
        "requests x in / out",
        "unit",
        *sides,
        *(["ratio"] if result.ratios else []),
        *(f"{name}'s card" for name in sides if has_power),
    )
    for rows in zip(*(side.rows for side in sides.values()), strict=True):
        table.add_row(
            rows[0].row,
            rows[0].unit,
            *(figure(row.tok_s) for row in rows),
            *([_ratio(result.ratios.get(rows[0].row))] if result.ratios else []),
            *(_power(row.power) for row in rows if has_power),
        )
    plain_console().print(table)


def _limit(sweep: SweepOutcome) -> str:
    if sweep.max_load is None:
        return "none"
    return figure(sweep.max_load) + ("" if sweep.bracketed else " or more")


def _print_sweeps(sweeps: dict[str, SweepOutcome], result: CompareResult) -> None:
    unit, has_power = next(iter(sweeps.values())).unit, result.machine.card is not None
    columns = ("attainment", "SLOs", "output tok/s", "TTFT p50 ms", "TPOT p50 ms")
    table = new_table("over HTTP", unit, *columns, *(["card"] if has_power else []))
    points = [(name, point) for name, sweep in sweeps.items() for point in sweep.points]
    for name, point in sorted(points, key=lambda pair: pair[1].load):
        summary = point.summary
        table.add_row(
            name,
            figure(point.load),
            f"{summary.attainment:.0%}",
            "met" if point.passed else "missed",
            *map(figure, (summary.output_tokens_per_s, summary.ttft_ms.p50, summary.tpot_ms.p50)),
            *([_power(point.power)] if has_power else []),
        )
    print()
    plain_console().print(table)
    limits = ", ".join(f"{name} {_limit(sweep)}" for name, sweep in sweeps.items())
    ratio = f"; ratio {_ratio(result.ratios['sweep'])}" if "sweep" in result.ratios else ""
    print(f"Highest {unit} within the SLOs: {limits}{ratio}")
    for name, sweep in sweeps.items():
        for warning in sweep.warnings:
            print(printable(f"Warning for {name}: {warning}"))


def _describe(name: str, side: SideResult) -> str:
    return f"{name} {side.version} on {side.device}, with torch {side.torch}: {side.precision}"


def print_comparison(result: CompareResult) -> None:
    if result.sides:
        print(printable(f"{result.model}, measured at {result.started_at}"))
        for name, side in result.sides.items():
            print(printable(_describe(name, side)))
            print(printable(f"  {shlex.join(side.flags)}"))
        print()
        _print_suite(result)
    if sweeps := {name: side.sweep for name, side in result.sides.items() if side.sweep}:
        _print_sweeps(sweeps, result)
    for problem in result.problems:
        print(printable(problem))
