"""Decoding the files that users bring, and writing those that commands are asked for."""

import codecs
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


def check_writable(path: Path | None) -> None:
    """Fail before a long run rather than after it."""
    if path is not None:
        existed = path.exists()
        write_bytes(path, b"", mode="ab")
        if not existed:
            path.unlink()


def write_bytes(path: Path, data: bytes, mode: str = "wb") -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path} ({error.strerror}): choose another path") from None


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.encode(value) + b"\n")
