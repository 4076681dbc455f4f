"""Decoding the files that users bring, and writing those that commands are asked for."""

import codecs
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from pdserve.common.errors import UsageError


def decode_text(data: bytes | bytearray) -> str:
    """UTF-16 by its byte-order mark, else UTF-8, else Windows' legacy encoding."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "choose another path"
        raise UsageError(f"cannot write {path} ({error.strerror}): {remedy}") from None


def check_writable(path: Path | None) -> None:
    """Fail before a long run rather than after it."""
    if path is not None:
        with _writing(path):
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.resolve().unlink()


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can be written to but not replaced."""
    return (
        path.absolute().is_relative_to("/dev/fd")
        or path == Path("/dev/stdout")
        or (path.exists() and not path.is_file())
    )


def write_bytes(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that a failure or a kill leaves the old one whole."""
    with _writing(path):
        if is_stream(path):
            path.write_bytes(data)
            return
        target = path.resolve()
        draft = target.with_name(f".pdserve-{secrets.token_hex(6)}.tmp")
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.encode(value) + b"\n")
