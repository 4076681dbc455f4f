"""One worker's part in a request."""

from dataclasses import dataclass, field

from pdserve.common.messages import AttemptId, AttemptOutput
from pdserve.common.request import Logprob, PromptReport, Timings
from pdserve.engine.scheduling.sequence import Advance, Sequence


@dataclass(eq=False, slots=True)
class Attempt:
    """A sequence, with the logprobs, report and timings sent to its router. A hand-off carries these too."""

    id: AttemptId
    seq: Sequence
    logprobs: list[Logprob] = field(default_factory=list)  # of the tokens generated here
    report: PromptReport | None = None
    timings: Timings = field(default_factory=Timings)
    stage_began: float | None = None  # for timings: its admission, then its first token or the commit

    def output(self, advance: Advance, worker_id: str, now: float) -> AttemptOutput:
        """The message for the router. Those of the first two steps also say where the time went."""
        (_, request, attempt), seq, tokens = self.id, self.seq, advance.tokens
        if advance.error:
            return AttemptOutput(request, attempt, 0, [], event=seq.finish, detail=advance.error)
        output = AttemptOutput(
            request, attempt, len(seq.tokens) - len(tokens), tokens, advance.logprobs, seq.finish
        )
        if advance.logprobs:
            self.logprobs += advance.logprobs
        if self.timings.first_decode_ms is None:
            assert self.stage_began is not None
            elapsed_ms, timings = (now - self.stage_began) * 1000, self.timings
            if advance.report:
                output.prompt = self.report = advance.report
                timings.queue_ms = (self.stage_began - seq.request.arrived_at) * 1000
                timings.prefill_ms, timings.prefill_worker = elapsed_ms, worker_id
                self.stage_began = now
            else:
                timings.first_decode_ms, timings.decode_worker = elapsed_ms, worker_id
            output.timings = timings
        return output
