"""Result files, grouped into the curves of a report."""

from collections.abc import Sequence
from dataclasses import dataclass

from pdserve.bench.results.format import Result, Run, Slo
from pdserve.bench.results.sweep import conclude
from pdserve.common.system.console import printable


@dataclass
class Series:
    label: str
    simulated: bool
    workload: str
    slo: Slo
    runs: list[Run]  # by rising load
    warnings: list[str]

    @property
    def name(self) -> str:
        return f"{printable(self.label)} ({'simulated' if self.simulated else 'measured'})"

    @property
    def max_rate(self) -> float | None:
        rated = [run for run in self.runs if run.rate]
        return conclude(rated, self.slo).max_rate if len(rated) > 1 and self.slo.limits else None

    @property
    def headline(self) -> Run:
        """The run at the highest passing rate, or else the one with most goodput."""
        limit = self.max_rate
        candidates = [run for run in self.runs if limit and run.rate == limit] or self.runs
        return max(candidates, key=lambda run: run.summary.goodput_rps)

    def overview(self) -> dict[str, object]:
        """Its entry in the file that `bench report --json` writes."""
        runs = [
            {"rate": run.rate, "concurrency": run.concurrency, "summary": run.summary} for run in self.runs
        ]
        return {"label": self.label, "simulated": self.simulated, "max_rate": self.max_rate, "runs": runs}


def _load(run: Run) -> tuple[float, float]:
    return run.concurrency or 0, run.rate or float("inf")


def collect(results: Sequence[tuple[str, Result]]) -> list[Series]:
    """Files that differ only in their load join into one curve. Others with the same label get their path."""
    found: list[Series] = []
    for path, result in results:
        new = Series(result.label, result.simulated, result.workload, result.slo, [], [])
        namesake = next((series for series in found if series.name == new.name), None)
        if namesake:
            alike = (namesake.workload, namesake.slo) == (new.workload, new.slo)
            if alike and not set(map(_load, namesake.runs)) & set(map(_load, result.runs)):
                new = namesake
            else:
                new.label += f", {path}"
        new.runs = sorted([*new.runs, *result.runs], key=_load)
        new.warnings += result.warnings
        if new is not namesake:
            found.append(new)
    return found
