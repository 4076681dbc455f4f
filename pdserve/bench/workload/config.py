"""The flags that describe traffic and its SLOs, shared by `bench serve`, `simulate` and `plan`."""

from dataclasses import dataclass, replace
from typing import Literal

from pdserve.common.config.field import setting
from pdserve.common.config.routing import SloConfig

MAX_REQUESTS = 2_000_000
MAX_TOKENS = 10_000_000  # in one prompt or reply


@dataclass(frozen=True)
class WorkloadConfig:
    """Workload"""

    input_len: int = setting(1024, "New prompt tokens in a request or turn.", minimum=1, maximum=MAX_TOKENS)
    output_len: int = setting(128, "Output tokens per request.", minimum=1, maximum=MAX_TOKENS)
    length_spread: float = setting(
        0.0, "Draw both lengths uniformly within this fraction of their means.", minimum=0, maximum=1
    )
    swing_input_len: int | None = setting(
        None, "Alternate between --input-len and this length.", minimum=1, maximum=MAX_TOKENS
    )
    swing_output_len: int | None = setting(
        None, "Alternate between --output-len and this length.", minimum=1, maximum=MAX_TOKENS
    )
    swing_seconds: float = setting(120.0, "Seconds in each phase of alternating lengths.", minimum=0.001)
    shared_prefix_len: int = setting(
        0, "Tokens of shared prefix before each prompt, on top of --input-len.", minimum=0, maximum=MAX_TOKENS
    )
    num_prefixes: int = setting(1, "Distinct shared prefixes.", minimum=1)
    turns: int = setting(1, "Turns in a conversation; each carries all that came before.", minimum=1)
    think_time: float = setting(1.0, "Mean seconds from a reply to the next turn.", minimum=0)
    trace: str | None = setting(None, "Replay a Mooncake, aiperf, Bailian, Azure or BurstGPT trace.")
    trace_time_unit: Literal["auto", "s", "ms", "us", "ns", "days"] = setting(
        "auto", "The unit of a trace's numeric timestamps. auto goes by its format."
    )
    trace_block_size: int | None = setting(
        None, "Tokens for each of a trace's hash_ids. Default: 16 for Bailian, or else 512.", minimum=1
    )
    sharegpt: str | None = setting(None, "Replay a ShareGPT file, up to --turns turns of each conversation.")
    tokenizer: str | None = setting(None, "The server's tokenizer: a hub name, a folder or a tokenizer.json.")
    num_requests: int | None = setting(
        None, "Requests in a run. Default: all of a file, or else 200.", minimum=1, maximum=MAX_REQUESTS
    )
    skip_requests: int = setting(0, "Leave out this many requests from the start of a file.", minimum=0)
    max_request_len: int | None = setting(
        None, "Leave out a file's requests whose prompt and reply are longer than this.", minimum=2
    )
    seed: int = setting(0, "Seeds lengths and arrival times.", minimum=0)

    @property
    def swung(self) -> "WorkloadConfig | None":
        """The second phase of a workload that alternates between two lengths."""
        if not (self.swing_input_len or self.swing_output_len):
            return None
        lengths = self.swing_input_len or self.input_len, self.swing_output_len or self.output_len
        return replace(self, input_len=lengths[0], output_len=lengths[1])


@dataclass(frozen=True)
class LoadConfig:
    """Load"""

    rate: float | None = setting(
        None, "Mean requests/s. Default: a trace's own times, or else all at once.", "--request-rate"
    )
    arrivals: Literal["auto", "poisson", "bursty", "uniform"] = setting(
        "auto", "auto is a trace's own times, or else poisson."
    )
    burst_cv: float = setting(
        3.0, "The coefficient of variation of bursty inter-arrival times.", minimum=1, maximum=30
    )
    concurrency: int | None = setting(
        None, "Closed loop: keep this many conversations open, instead of sending at a rate.", minimum=1
    )
    duration: float | None = setting(
        None, "With a rate: send for this many seconds, instead of a number of requests.", minimum=0.001
    )


@dataclass(frozen=True)
class GoalConfig(SloConfig):
    """SLOs"""

    attainment: float = setting(
        0.9, "The share of requests that must meet the SLOs: 0.9 or 90.", minimum=0.01, maximum=100
    )

    @property
    def share(self) -> float:
        return self.attainment / 100 if self.attainment > 1 else self.attainment


@dataclass(frozen=True)
class SweepConfig:
    """Sweep"""

    sweep: bool = setting(False, "Search for the highest --rate, or --concurrency, that meets the SLOs.")
    sweep_rates: str | None = setting(None, "Run just these rates, such as 2,4,8.")
    sweep_concurrency: str | None = setting(None, "Run just these values of --concurrency, such as 1,8,64.")
    repeats: int = setting(
        1, "Runs at each load, with a new seed for each, to give 95% intervals.", minimum=1, maximum=100
    )
    sweep_tolerance: float = setting(
        0.05, "Stop when the passing and failing loads are this close.", minimum=0.001, maximum=1
    )
