"""Makes one rank's step fit those of the other ranks with which it exchanges tokens for experts.

A step of decodes is padded to the largest set's rows, and to its drafts, so that all sets replay the same
CUDA graph. If any set has a chunk, each runs its own step eagerly, with exact sizes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pdserve.common.config.engine import EngineConfig
from pdserve.engine.scheduling.draft_policy import RoundSizes
from pdserve.engine.step import GroupShape, Round, Step
from pdserve.models.experts.balancer import ExpertBalancer
from pdserve.models.experts.dispatch import ExpertDispatch


class GroupSteps:
    def __init__(self, dispatch: ExpertDispatch, config: EngineConfig, rounds: RoundSizes | None) -> None:
        """Make it once the model is loaded, and before its drafter is."""
        self._dispatch, self._rounds = dispatch, rounds
        self._model_layers = set(dispatch.layers)
        # NCCL's fixed shapes carry mostly empty rows, which only a graph is worth.
        self._is_always_exact = config.disable_cuda_graph and config.moe_a2a_backend != "nixl"
        interval = config.eplb_rebalance_num_iterations
        self.balancer = ExpertBalancer(dispatch, interval) if config.enable_eplb else None

    def reserve_bytes(self) -> int:
        """Working memory that start-up's largest step does not show."""
        return max(self._dispatch.reserve_bytes(), self.balancer.reserve_bytes() if self.balancer else 0)

    def end_warm_up(self) -> None:
        self._dispatch.is_warming_up = False
        if self.balancer:
            self.balancer.forget_load()

    @contextmanager
    def fitting(self, step: Step) -> Iterator[Step]:
        """Around a launch: the step to run in place of this one."""
        dispatch, own = self._dispatch, GroupShape.of(step)
        shape = step.agreed or own
        if self._is_always_exact:
            shape = shape._replace(is_exact=True)
        if shape.width and not (self._rounds and shape.width in self._rounds.widths(shape.rows)):
            shape = shape._replace(is_exact=True)  # one set has drafts, and another too many rows for them
        step = replace(step, agreed=shape)
        if shape.width and not shape.is_exact:
            step.round = replace(step.round or Round(0, [0] * len(step.decode_slots)), width=shape.width)
        if self.balancer and not dispatch.is_warming_up:
            self.balancer.before_step()
        dispatch.is_exact = shape.is_exact
        try:
            if shape.is_exact:  # another set may make more drafts, with a head whose experts are here too
                head = [layer for name, layer in dispatch.layers.items() if name not in self._model_layers]
                for layer in head * (shape.width - own.width):
                    dispatch.stand_by(layer)
            yield step
        finally:
            dispatch.is_exact = False  # as when a graph is captured
