"""Writing the files that commands are asked for."""

from pathlib import Path

import msgspec

from pdserve.common.errors import UsageError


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
