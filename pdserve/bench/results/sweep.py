"""One run or a sweep of rates, against a real server or the simulator."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec

from pdserve.bench.results.format import Interrupted, Result, Run, Slo, Sweep
from pdserve.bench.workload.config import GoalConfig, SweepConfig
from pdserve.bench.workload.shape import Schedule
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError

MAX_DOUBLINGS = 12
MAX_HALVINGS = 4
BACKLOG = 0.8  # throughput under this share of the offered rate means that the queue kept growing
PLATEAU = 1.05  # so does a rate this far over the best throughput, when higher rates add none


def slo_of(config: GoalConfig) -> Slo:
    return Slo(config.slo_ttft_ms, config.slo_tpot_ms, config.slo_itl_ms, config.share)


def passes(run: Run, slo: Slo) -> bool:
    return run.summary.attainment >= slo.attainment - 1e-9


def conclude(runs: list[Run], slo: Slo) -> Sweep:
    runs = sorted(runs, key=lambda each: each.rate or 0)
    failing = next((index for index, each in enumerate(runs) if not passes(each, slo)), len(runs))
    return Sweep(runs[failing - 1].rate if failing else None, failing < len(runs), runs)


def _commonest_error(run: Run) -> str | None:
    errors = Counter(record.error for record in run.requests if record.status == "failed")
    return errors.most_common(1)[0][0] if errors else None


def _is_unsustainable(chosen: Run, sweep: Sweep) -> bool:
    rate, served = sweep.max_rate or 0, chosen.summary.throughput_rps
    best = max(each.summary.throughput_rps for each in sweep.runs)
    return served < BACKLOG * rate or (sweep.bracketed and rate > PLATEAU * best)


class Experiment:
    """Checks its flags at once, so that a mistake costs no run."""

    def __init__(self, workload: Workload, slo: Slo, config: SweepConfig) -> None:
        self._workload, self._slo, self._config = workload, slo, config
        self._rates = _parse_rates(config.sweep_rates) if config.sweep_rates is not None else None
        self.is_sweep = config.sweep or self._rates is not None
        if self.is_sweep and workload.load.concurrency:
            raise UsageError("a sweep varies the rate: leave out --concurrency")
        if config.sweep and not slo.limits:
            raise UsageError("--sweep needs an SLO: add --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
        self._runs: list[Run] = []

    def perform(
        self, run: Callable[[Schedule], Run], *, label: str, simulated: bool, settings: dict[str, Any]
    ) -> Result:
        """After Ctrl-C, a sweep keeps the runs that it finished, and a single run the requests."""
        workload, sweep, cut_short = self._workload, None, []
        if self.is_sweep:
            try:
                self._sweep(run)
            except KeyboardInterrupt:
                if not self._runs:
                    raise
                cut_short.append("The sweep was interrupted: the run under way is left out.")
            sweep = conclude(self._runs, self._slo)
            chosen = next((each for each in sweep.runs if each.rate == sweep.max_rate), sweep.runs[0])
        else:
            try:
                chosen = run(workload.schedule())
            except Interrupted as interrupted:
                chosen = interrupted.run
                cut_short.append(
                    f"The run was interrupted after {len(chosen.requests)} requests. Those still open are "
                    "left out, and may have been the slowest."
                )
        result = Result(
            **msgspec.structs.asdict(chosen),
            simulated=simulated,
            label=label,
            workload=workload.name,
            slo=self._slo,
            settings={**asdict(workload.config), **asdict(workload.load), **settings},
            sweep=sweep,
        )
        result.warnings = [*cut_short, *chosen.warnings, *self._caveats(chosen, sweep)]
        return result

    def _sweep(self, run: Callable[[Schedule], Run]) -> None:
        """Run the given rates, or else double or halve until one passes and one fails, and then bisect."""
        if self._rates is not None:
            for rate in self._rates:
                self._runs.append(run(self._workload.schedule(rate)))
            return
        rate = start = self._workload.load.rate or self._workload.own_rate or 1.0
        low = high = None  # the highest rate that passed, and the lowest that failed
        while start / 2**MAX_HALVINGS <= rate <= start * 2**MAX_DOUBLINGS:
            schedule = self._workload.schedule(rate)
            self._runs.append(latest := run(schedule))
            if not latest.summary.completed and _commonest_error(latest):
                return  # the server is down, or can serve none of these at any rate
            if passes(latest, self._slo):
                low = rate
            else:
                high = rate
            if high is None:
                if schedule.conversations[-1].at < latest.summary.duration_s / 20:
                    return  # the requests already arrive all at once, so a higher rate changes nothing
                rate *= 2
            elif low is None:
                rate /= 2
            elif high <= low * (1 + self._config.sweep_tolerance):
                return
            else:
                rate = math.sqrt(low * high)

    def _caveats(self, chosen: Run, sweep: Sweep | None) -> list[str]:
        caveats = []
        if self._workload.left_out:
            caveats.append(f"{self._workload.left_out} requests over --max-request-len were left out.")
        if sweep and _is_unsustainable(chosen, sweep):
            caveats.append(
                f"At {sweep.max_rate:.3g} requests/s only {chosen.summary.throughput_rps:.3g} a second were "
                "served: the runs are too short to show that this rate can last. Raise --num-requests or "
                "--duration."
            )
        if self._workload.ran_out:
            caveats.append(
                f"{self._workload.name} ran out of requests, so a run was shorter than --duration."
            )
        for each in sweep.runs if sweep else []:
            if each is not chosen and (error := _commonest_error(each)):
                caveats.append(
                    f"Requests failed at {each.rate:.3g} requests/s, so it shows no limit: {error}"
                )
            if each is not chosen and each.generator and each.generator.bottleneck:
                caveats.append(f"The load generator was a bottleneck at {each.rate:.3g} requests/s.")
        return caveats


def _parse_rates(text: str) -> list[float]:
    try:
        rates = sorted({float(part) for part in text.split(",")})
    except ValueError:
        rates = []
    if not rates or not all(0 < rate < math.inf for rate in rates):
        raise UsageError(f"--sweep-rates is {text!r}: give positive numbers, such as 2,4,8")
    return rates
