"""One job's reply as it grows: tokens in, text out."""

from dataclasses import dataclass, field
from typing import Literal

from pdserve.api.output.markers import MarkerScanner
from pdserve.api.vocabulary import Detokenizer
from pdserve.common.request import Job, Logprob, PromptReport, Timings

Finish = Literal["stop", "length"]


@dataclass(eq=False)
class OutputSample:
    job: Job
    index: int  # among all the samples of the request
    prompt_index: int
    detokenizer: Detokenizer
    stops: MarkerScanner | None  # finds the stop strings
    keep_stop: bool
    scores_only: bool  # no token was asked for, but an engine always makes one
    report: PromptReport = field(default_factory=PromptReport)
    scorer: "OutputSample | None" = None  # the sibling whose job scores the prompt for this sample too
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # the text that each token added to the output
    finish: Finish | None = None
    matched: str | int | None = None  # the stop string or stop token
    timings: Timings | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        return (self.scorer or self).report.logprobs or []

    def add(self, token: int, logprob: Logprob | None, finish: Finish | None) -> str:
        """Take the next token, and return the text that can now be shown. A stop string sets `finish`."""
        if self.scores_only:
            self.finish = "length"
            return ""
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        if finish is None:
            text = self.detokenizer.add(token)
        else:
            self.finish = finish
            self.matched = token if finish == "stop" else None
            text = "" if finish == "stop" and not self.keep_stop else self.detokenizer.add(token)
            text += self.detokenizer.flush()
        if self.stops is not None:
            text, stop, _ = self.stops.feed(text, len(self.tokens) > self.job.sampling.min_tokens)
            if stop is not None:
                self.finish, self.matched = "stop", stop
                text += stop if self.keep_stop else ""
            elif finish is not None:
                text += self.stops.flush()
        self.pieces.append(text)
        return text
