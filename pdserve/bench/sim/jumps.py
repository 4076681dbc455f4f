"""A scheduler that can pass over many decode steps at once, which is most of a simulation's speed."""

from pdserve.engine.scheduling.scheduler import Scheduler
from pdserve.engine.scheduling.sequence import Sequence, State


class JumpingScheduler(Scheduler):
    def steady_steps(self) -> int:
        """How many more steps would be just like the launched ones: the same decodes, and nothing else."""
        rows = [seq for seq in self.running if seq.state is State.RUNNING]
        if not self._launched or any(step.chunks or seqs != rows for step, seqs in self._launched):
            return 0
        if any(seq.export_at is not None or seq.timings.first_decode_ms is None for seq in rows):
            return 0
        room = self.pool.available // len(rows) * self.config.page_size
        return min(room, *(seq.kv_limit - seq.planned for seq in rows))

    def skip(self, steps: int, token: int) -> list[Sequence]:
        """As if up to `steady_steps` had run before the launched ones, sampling `token`."""
        rows = self._launched[0][1]
        for step, _ in self._launched:
            step.decode_positions = [position + steps for position in step.decode_positions]
        for seq in rows:
            seq.tokens += [token] * steps
            seq.computed += steps
            seq.planned += steps
            while len(seq.pages) < self._pages_for(seq.planned):
                self._grow(seq)
            if seq.computed // self.config.page_size > seq.published:
                self.prefix.publish(seq)
        self.counters.steps += steps
        self.counters.tokens_generated += steps * len(rows)
        return rows
