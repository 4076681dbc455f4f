"""The reasons that a router gives for its decisions, in log lines and as the labels of counters."""

from typing import Literal

PlacementReason = Literal[
    "cached_prefix",  # the lowest TTFT, on a worker that has a part of the prompt
    "earliest",  # the lowest TTFT
    "power_of_two",
    "round_robin",
    "random",
    "short_prompt",  # too little to compute to be worth a hand-off
    "decode_slack",  # a decode worker's spare time gives the lowest TTFT
    "decode_full",  # no decode worker has room, so a prefill worker decodes too
    "no_partner",  # one pool is missing, or out of reach
    "sibling",  # with another sample of the same prompt
]

RoleReason = Literal["decode_full", "prefill_busy", "by_hand"]
