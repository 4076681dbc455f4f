"""Fits the kernels' efficiencies to measured steps, and reports how far the estimates are from them."""

import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from pdserve.models.architectures import parse_spec
from pdserve.models.shapes import SHAPES
from pdserve.sim.estimate.cards import card_of
from pdserve.sim.estimate.efficiency import Calibration, Efficiency, MeasuredShape
from pdserve.sim.estimate.model import PlannedModel
from pdserve.sim.estimate.steps import RankEstimate
from pdserve.sim.estimate.work import RankWork

HELD_OUT = ["30b-a3b", "8b-vl"]  # each of their kernels is in another shape too
PRIOR_WEIGHT = 0.03  # keeps a figure near its default if the steps say little about it
# No kernel reaches the data sheet's peak, but a free fit would use such a figure to hide an error elsewhere.
LARGEST_SHARE, EXCESS_WEIGHT = 0.95, 3.0
LARGE_ERROR = 0.12  # larger errors weigh more, since the worst one is what counts
CASE_STEPS = 30  # a case with more steps weighs no more
ROUNDS, DAMPING, NUDGE = 14, 0.02, 1e-3


def work_of(measured: MeasuredShape) -> RankWork:
    model = PlannedModel(parse_spec(SHAPES[measured.shape]), "fp8" if measured.fp8 else None, measured.fp8)
    return RankWork(model, measured.parallel)


def errors(measured: MeasuredShape, work: RankWork, efficiency: Efficiency) -> list[float]:
    card = card_of(measured.device)
    assert card, f"{measured.device} is not a known card"
    return RankEstimate(work, card, efficiency).steps().errors(measured.steps)


def fit(measurements: list[MeasuredShape]) -> Calibration:
    """Damped Gauss-Newton on the logarithms of the figures, which keeps them positive."""
    cases = [(each, work_of(each)) for each in measurements if each.case not in HELD_OUT]
    prior = np.log(astuple(Efficiency()))
    is_share = prior < 0  # the figures whose default is under 1

    def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
        efficiency = Efficiency(*np.exp(logs).tolist())
        excess = is_share * np.maximum(0, logs - np.log(LARGEST_SHARE))
        parts = [PRIOR_WEIGHT * (logs - prior), EXCESS_WEIGHT * excess]
        for each, work in cases:
            misses = np.log1p(errors(each, work, efficiency))
            weight = min(1.0, (CASE_STEPS / len(misses)) ** 0.5)
            parts.append(weight * misses * np.hypot(1, misses / LARGE_ERROR))
        return np.concatenate(parts)

    logs, unit = prior, np.eye(len(prior))
    for _ in range(ROUNDS):
        now = residuals(logs)
        slopes = np.array([(residuals(logs + NUDGE * each) - now) / NUDGE for each in unit]).T
        step = np.linalg.solve(slopes.T @ slopes + DAMPING * unit, -slopes.T @ now)
        logs = min((logs + step * size for size in (1, 0.3, 0)), key=lambda x: np.square(residuals(x)).sum())
    fitted = Efficiency(*(float(f"{value:.4g}") for value in np.exp(logs)))
    return Calibration(fitted, HELD_OUT, measurements)
