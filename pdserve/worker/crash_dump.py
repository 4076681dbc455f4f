"""What a worker leaves behind when it dies: its last requests, without their tokens."""

import logging
import os
from pathlib import Path

import msgspec

from pdserve.common.errors import UsageError
from pdserve.common.messages import Status
from pdserve.handoff.attempt import Attempt
from pdserve.observe.metrics import stages_ms

log = logging.getLogger(__name__)

DUMP_VERSION = 1
NO_ERROR_RECORDED = (
    "None was recorded. Unless this worker is still running, it was killed, or died in native code."
)


class RequestRecord(msgspec.Struct):
    id: str
    attempt: int
    state: str
    finish: str | None
    prompt_tokens: int
    output_tokens: int
    computed_tokens: int
    cached_tokens: int | None
    max_tokens: int
    pages: int
    steps_in_flight: int
    options: list[str]  # the sampling options that were set; their values may be a user's text
    stages_ms: dict[str, float]


class CrashDump(msgspec.Struct):
    version: int
    pdserve_version: str
    time: float
    worker: str
    pid: int
    model: str
    error: str
    status: Status
    running: list[RequestRecord]
    ended: list[RequestRecord]  # oldest first


def record_of(attempt: Attempt) -> RequestRecord:
    seq, sampling = attempt.seq, attempt.seq.request.sampling
    plain = type(sampling)(sampling.max_tokens)
    return RequestRecord(
        id=attempt.id.request,
        attempt=attempt.id.attempt,
        state=seq.state.name.lower(),
        finish=seq.finish,
        prompt_tokens=seq.request.prompt_length,
        output_tokens=seq.generated,
        computed_tokens=seq.computed,
        cached_tokens=seq.cached_tokens,
        max_tokens=sampling.max_tokens,
        pages=sum(len(table.pages) for table in seq.cache.tables),
        steps_in_flight=seq.in_flight,
        options=[name for name in plain.__struct_fields__ if getattr(sampling, name) != getattr(plain, name)],
        stages_ms=stages_ms(attempt.timings),
    )


def prepare_folder(folder: str, flag: str = "--crash-dump-folder") -> Path:
    path = Path(folder).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {path} ({error.strerror}): choose another {flag}") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write in {path}: choose another {flag}")
    return path


def write_dump(path: Path, dump: CrashDump) -> bool:
    """Replaces the file atomically. A full disk must neither stop the worker nor hide its own error."""
    partial = path.with_name(f".{path.name}.part")
    try:
        partial.write_bytes(msgspec.json.encode(dump) + b"\n")
        partial.replace(path)
    except OSError as error:
        log.warning("cannot write %s: %s", path, error.strerror)
        return False
    return True
