"""The states of a request in a router, and every legal transition between them.

A request has two states at once. Its *stage* says which workers have it, and its *reply* state says what
the client has been sent. A failover changes only the stage, which is why the client sees just a pause.
"""

from typing import Literal

Stage = Literal["queued", "running", "handing_off", "handed_off", "ended"]
StageEvent = Literal[
    "place", "add_target", "drop_target", "source_let_go", "target_took_over", "retry", "end"
]

STAGES: dict[Stage, dict[StageEvent, Stage]] = {
    # No worker has it.
    "queued": {"place": "running", "end": "ended"},
    # The source has it. A split placement adds a target at once, and a drain adds one in mid-reply.
    "running": {"add_target": "handing_off", "retry": "queued", "end": "ended"},
    # The source has it, and the target waits for its KV. The two report over separate connections, so the
    # target's first token may arrive before the source says that it has let go.
    "handing_off": {
        "source_let_go": "handed_off",
        "target_took_over": "running",
        "drop_target": "running",
        "retry": "queued",
        "end": "ended",
    },
    # Only the target has it. With its first token, it becomes the source.
    "handed_off": {"target_took_over": "running", "retry": "queued", "end": "ended"},
    "ended": {},
}

ReplyState = Literal["unanswered", "withheld", "streaming"]
ReplyEvent = Literal["first_token", "release"]

REPLY_STATES: dict[ReplyState, dict[ReplyEvent, ReplyState]] = {
    "unanswered": {"first_token": "withheld"},
    # The router may delay the first token, so that the hand-off counts against TTFT instead of ITL.
    "withheld": {"release": "streaming"},
    "streaming": {},
}
