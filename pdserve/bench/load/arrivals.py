"""Decides which events of a stream brought tokens.

An event with text did. One without may be a token (`<think>`, half a character, a server with no tokenizer)
or only framing (a role, a finish reason, a heartbeat). The server's own count of tokens says how many of
those are needed.
"""

from dataclasses import dataclass, field

SAME_MOMENT_S = 0.002  # events this close together were written for one token
FRONT_END_S = 0.01  # a server may take this long to accept a request, on top of the network
HIDDEN_TAGS = 2  # a reply may lack events for this many tokens and still have one token in each event


@dataclass
class Arrivals:
    """The times of a stream's events, by what they are known to be."""

    sent: float = 0.0
    answered: float = 0.0  # when the response's headers came
    round_trip: float = 0.0  # of an idle server
    tokens: list[float] = field(default_factory=list)
    blanks: list[float] = field(default_factory=list)  # deltas with no text
    openings: list[float] = field(default_factory=list)  # a role, or the start of a message or item
    counted_opening: float | None = None  # one whose usage already has a token
    blank_finish: float | None = None
    starts_hidden: bool = False  # the reply begins with reasoning or a call, whose tag is not sent as text
    has_stopped: bool = False  # before its length limit, so the count may include an end-of-sequence token

    def token_times(self, count: int | None) -> list[float]:
        """When tokens arrived, given how many there were, if that is known. One arrival may bring several."""
        finish = [] if self.blank_finish is None else [self.blank_finish]
        if count is None:
            times = sorted(self.tokens + self.blanks) + ([] if self.tokens else finish)
            return self._opening(times, 1 if self.starts_hidden else 0) + times
        missing = count - len(self.tokens)
        times = sorted(self.tokens + self._blank_tokens(missing))
        ends_hidden = self.has_stopped and finish and not self.starts_hidden and self.counted_opening is None
        times = self._opening(times, count - len(times) - bool(ends_hidden)) + times
        return times + finish if len(times) < count else times

    def _blank_tokens(self, missing: int) -> list[float]:
        """The blanks that were tokens. A heartbeat that is taken for one would hide a stall.

        Tokens are also missing if events bring several each, so many blanks count only if they fit the count.
        """
        fit = abs(missing - len(self.blanks)) <= HIDDEN_TAGS
        are_tokens = fit or not self.tokens or len(self.blanks) <= HIDDEN_TAGS
        return self.blanks[-missing:] if missing > 0 and are_tokens else []

    def _opening(self, times: list[float], missing: int) -> list[float]:
        """The opening event, if it stands for a first token that had no text.

        Some servers send it with the first token, and others as soon as they accept the request. Counting
        the second kind would report a TTFT of almost nothing.
        """
        opened = self.counted_opening
        if opened is None and (missing <= HIDDEN_TAGS or self.starts_hidden or not self.tokens):
            opened = next(filter(self._was_held_back, self.openings), None)
        if opened is None or missing <= 0:
            return []
        return [opened] if not times or times[0] - opened > SAME_MOMENT_S else []

    def _was_held_back(self, moment: float) -> bool:
        after_headers = moment - self.answered > SAME_MOMENT_S
        return after_headers or moment - self.sent > 2 * self.round_trip + FRONT_END_S
