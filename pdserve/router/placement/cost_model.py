"""Predicts a worker's first tokens and decode steps, from the step costs that workers report."""

import math
from collections.abc import Iterable

from pdserve.common.stats import StepCost
from pdserve.router.placement.slo import SloTargets
from pdserve.router.workers.backlog import Work
from pdserve.router.workers.state import Worker

# Until a worker has reported. Only its proportions matter then: no deadline is judged by it.
UNKNOWN_COST = StepCost(least=0.0, token=2e-5, key=4e-8, pair=1e-9, widest=0)
TRUSTED_TOKENS = 512  # steps this large show the true cost of a token
USABLE = 0.8  # of the gap limit: the rest is headroom, and rounding to step sizes
LEAST_SPEED = 0.02


class CostModel:
    def __init__(self, slo: SloTargets) -> None:
        self.slo = slo
        self._best: dict[int, StepCost] = {}  # the best informed, for each tensor-parallel size

    def learn(self, workers: Iterable[Worker]) -> None:
        reported = [(w.info.tp_size, w.status.cost) for w in workers if w.status and w.status.cost]
        self._best = dict(sorted(reported, key=lambda pair: pair[1].widest))

    def cost(self, worker: Worker) -> StepCost:
        """A worker that has run only small steps would look slow, and never be given a large one."""
        own, best = worker.status and worker.status.cost, self._best.get(worker.info.tp_size, UNKNOWN_COST)
        return own if own and own.widest >= min(TRUSTED_TOKENS, best.widest) else best

    def work(self, worker: Worker, tokens: int, cached: int) -> float:
        """Seconds of steps that a prompt takes."""
        return Work.of(tokens, cached).seconds(self.cost(worker))

    def speed(self, worker: Worker) -> float:
        """The share of its time that is left for prompts."""
        rows, context = worker.decoding
        if not rows:
            return 1.0
        cost = self.cost(worker)
        decoding = cost.key * context + cost.token * rows
        step = min(self.slo.itl, self.slo.step)
        if step == math.inf or cost.least > USABLE * step:
            return 1 / (1 + decoding / (cost.token * TRUSTED_TOKENS))
        return max(LEAST_SPEED, USABLE - decoding / step)

    def wait(self, worker: Worker, speed: float, due: float, now: float) -> float:
        """Seconds until it starts on a prompt that is due then."""
        cost = self.cost(worker)
        return (
            worker.backlog.seconds(cost, speed, due, now) + worker.foreign_prompt_tokens * cost.token
        ) / speed

    def step_share(self, worker: Worker, rows: int, context: int) -> float:
        """How near to the gap limit these decodes would bring its steps: 0 is a lone one, 1 the limit."""
        cost = self.cost(worker)
        room = USABLE * self.slo.itl - cost.least
        if room < cost.least / 4 or cost is UNKNOWN_COST:  # the limit cannot be kept at any load
            return 0.0
        return (cost.key * context + max(0.0, cost.token * rows - cost.least) + cost.token * rows / 3) / room
