"""One job's reply as it grows: tokens in, text out."""

from collections.abc import Sequence
from typing import Literal

from pdserve.api.output.markers import MarkerScanner
from pdserve.api.vocabulary import Detokenizer
from pdserve.common.request import Job, Logprob, PromptReport, Timings

Finish = Literal["stop", "length"]


class OutputSample:
    def __init__(
        self,
        job: Job,
        index: int,
        prompt_index: int,
        detokenizer: Detokenizer,
        stop_strings: Sequence[str],
        keep_stop: bool,
        scores_only: bool,
    ) -> None:
        self.job = job
        self.index = index  # among all the samples of the request
        self.prompt_index = prompt_index
        self.report = PromptReport()
        self.scorer: OutputSample | None = None  # the sibling whose job scores the prompt for this sample too
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.pieces: list[str] = []  # the text that each token added to the output
        self.finish: Finish | None = None
        self.matched: str | int | None = None  # the stop string or stop token
        self.timings: Timings | None = None
        self.hidden = detokenizer.hidden
        self._detokenizer = detokenizer
        self._stops = MarkerScanner(stop_strings) if stop_strings else None
        self._keep_stop = keep_stop
        self._scores_only = scores_only  # no token was asked for, but an engine always makes one

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        return (self.scorer or self).report.logprobs or []

    def add(self, token: int, logprob: Logprob | None, finish: Finish | None) -> str:
        """Take the next token, and return the text that can now be shown. A stop string sets `finish`."""
        if self._scores_only:
            self.finish = "length"
            return ""
        self.tokens.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        if finish is None:
            text = self._detokenizer.add(token)
        else:
            self.finish = finish
            self.matched = token if finish == "stop" else None
            text = "" if finish == "stop" and not self._keep_stop else self._detokenizer.add(token)
            text += self._detokenizer.flush()
        if self._stops is not None:
            text, stop, _ = self._stops.feed(text, len(self.tokens) > self.job.sampling.min_tokens)
            if stop is not None:
                self.finish, self.matched = "stop", stop
                text += stop if self._keep_stop else ""
            elif finish is not None:
                text += self._stops.flush()
        self.pieces.append(text)
        return text
