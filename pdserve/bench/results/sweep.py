"""One run, or a sweep over rate or concurrency, against a real server or the simulator."""

import math
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from typing import Any

import msgspec

from pdserve.bench.results.caveats import commonest_error, run_caveats, sweep_caveats
from pdserve.bench.results.format import Interrupted, Result, Run, Slo, Sweep
from pdserve.bench.results.repeats import join_repeats
from pdserve.bench.results.steadiness import find_growth
from pdserve.bench.workload.config import GoalConfig, SweepConfig
from pdserve.bench.workload.shape import Schedule
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError

MAX_DOUBLINGS = 12
MAX_HALVINGS = 4
MAX_CONCURRENCY = 65_536
UNFINISHED = "This file was saved while more runs were still to come."


def slo_of(config: GoalConfig) -> Slo:
    return Slo(config.slo_ttft_ms, config.slo_tpot_ms, config.slo_itl_ms, config.share)


def passes(run: Run, slo: Slo) -> bool:
    return run.summary.attainment >= slo.attainment - 1e-9 and run.growth is None


def conclude(runs: list[Run], slo: Slo) -> Sweep:
    runs = sorted(runs, key=lambda each: each.load)
    failing = next((index for index, each in enumerate(runs) if not passes(each, slo)), len(runs))
    rate, concurrency = (runs[failing - 1].rate, runs[failing - 1].concurrency) if failing else (None, None)
    return Sweep(rate, failing < len(runs), runs, concurrency)


class Experiment:
    """Checks its flags at once, so that a mistake costs no run."""

    def __init__(self, workload: Workload, slo: Slo, config: SweepConfig) -> None:
        self._workload, self._slo, self._config = workload, slo, config
        load = workload.load
        self._is_closed = bool(load.concurrency) or config.sweep_concurrency is not None
        self._loads = None
        if config.sweep_rates is not None:
            if self._is_closed:
                raise UsageError("--sweep-rates varies the rate: leave out --concurrency and its sweep")
            self._loads = _parse_loads("--sweep-rates", config.sweep_rates, float)
        elif config.sweep_concurrency is not None:
            if load.rate or load.duration or load.arrivals != "auto" or workload.config.swung:
                raise UsageError(
                    "--sweep-concurrency is closed-loop: leave out --rate, --duration, --arrivals, --swing-*"
                )
            self._loads = _parse_loads("--sweep-concurrency", config.sweep_concurrency, int)
            if self._loads[-1] > MAX_CONCURRENCY:
                raise UsageError(f"--sweep-concurrency goes up to {MAX_CONCURRENCY:,}: lower it")
        if config.sweep and not slo.limits:
            raise UsageError("--sweep needs an SLO: add --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
        self.is_sweep = config.sweep or self._loads is not None
        self.has_many_runs = self.is_sweep or config.repeats > 1
        self._runs: dict[float | None, Run] = {}  # by load

    def perform(
        self,
        run: Callable[[Schedule], Run],
        *,
        label: str,
        simulated: bool,
        settings: dict[str, Any],
        save: Callable[[Result], None] = lambda result: None,
    ) -> Result:
        """`save` gets the result so far after each of several runs.

        An interruption keeps the runs that had finished, or else the requests of a lone run.
        """
        workload = self._workload
        about: dict[str, Any] = {
            "simulated": simulated,
            "label": label,
            "workload": workload.name,
            "slo": self._slo,
            "settings": {**asdict(workload.config), **asdict(workload.load), **settings},
            "started_at": None if simulated else datetime.now().astimezone().isoformat(timespec="seconds"),
        }

        def measure(load: float | None) -> Run:
            repeats = []
            for repeat in range(self._config.repeats):
                repeats.append(latest := run(self._schedule(load, repeat)))
                latest.growth = find_growth(latest.requests, self._slo) if latest.rate else None
                self._runs[load] = join_repeats(repeats, self._slo)
                if self.has_many_runs:
                    save(self._result(about, UNFINISHED))
            return self._runs[load]

        try:
            if self._config.sweep and self._loads is None:
                self._search(measure)
            elif self._loads is None:
                measure(None)
            else:
                for load in self._loads:
                    measure(load)
        except KeyboardInterrupt as interrupt:
            if self._runs:
                what = "sweep was" if self.is_sweep else "repeats were"
                return self._result(about, f"The {what} interrupted: the run under way is left out.")
            if self.is_sweep or not isinstance(interrupt, Interrupted):
                raise
            self._runs[None] = interrupt.run
            return self._result(
                about,
                f"The run was interrupted after {len(interrupt.run.requests)} requests. Those still open are "
                "left out, and may have been the slowest.",
            )
        return self._result(about)

    def _schedule(self, load: float | None, repeat: int) -> Schedule:
        workload = self._workload.reseeded(repeat)
        if load and self._is_closed:
            return workload.at_concurrency(int(load)).schedule()
        schedule = workload.schedule(load)
        self._workload.ran_out |= workload.ran_out
        return schedule

    def _result(self, about: dict[str, Any], *warnings: str) -> Result:
        runs, workload = list(self._runs.values()), self._workload
        sweep = conclude(runs, self._slo) if self.is_sweep else None
        chosen = runs[0]
        if sweep:
            chosen = next((each for each in sweep.runs if each.load == sweep.max_load), sweep.runs[0])
        result = Result(**msgspec.structs.asdict(chosen), **about, sweep=sweep)
        result.warnings = [*warnings, *chosen.warnings, *workload.notes]
        if workload.left_out:
            result.warnings.append(f"{workload.left_out} requests over --max-request-len were left out.")
        if workload.ran_out:
            result.warnings.append(
                f"{workload.name} ran out of requests, so a run was shorter than --duration."
            )
        result.warnings += run_caveats(chosen, self._slo)
        if sweep:
            result.warnings += sweep_caveats(sweep, chosen, self._slo)
        return result

    def _search(self, measure: Callable[[float], Run]) -> None:
        """Double or halve the load until one run passes and one fails, and then bisect."""
        flags = self._workload.load
        load = start = flags.concurrency or flags.rate or self._workload.own_rate or 1.0
        least = 1 if self._is_closed else start / 2**MAX_HALVINGS
        most = MAX_CONCURRENCY if self._is_closed else start * 2**MAX_DOUBLINGS
        low = high = None  # the highest load that passed, and the lowest that failed
        while least <= load <= most and load not in self._runs:
            latest = measure(load)
            if not latest.summary.completed and commonest_error(latest):
                return  # the server is down, or can serve none of these at any load
            if passes(latest, self._slo):
                low = load
            else:
                high = load
            if high is None:
                if self._is_all_at_once(load, latest):
                    return
                load *= 2
            elif low is None:
                load /= 2
            elif high <= low * (1 + self._config.sweep_tolerance):
                return
            else:
                load = math.sqrt(low * high)
            if self._is_closed:
                load = round(load)

    def _is_all_at_once(self, load: float, run: Run) -> bool:
        """If so, a higher load would change nothing."""
        conversations = self._schedule(load, 0).conversations
        if self._is_closed:
            return len(conversations) <= load
        return conversations[-1].at < run.summary.duration_s / self._config.repeats / 20


def _parse_loads(flag: str, text: str, kind: type[int] | type[float]) -> list[float]:
    try:
        loads: list[float] = sorted({kind(part) for part in text.split(",")})
    except ValueError:
        loads = []
    if not loads or not all(0 < load < math.inf for load in loads):
        numbers = "whole numbers" if kind is int else "numbers"
        raise UsageError(f"{flag} is {text!r}: give positive {numbers}, such as 2,4,8")
    return loads
