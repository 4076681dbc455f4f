"""`--hicache-storage-backend file`: a file for each object, in a folder that any number of processes share.

A file is written under a temporary name and then renamed. Nothing is synced to the disk, since the checksum
finds whatever a power cut has damaged.

Writers count the folder's bytes in a *ledger* file, under a lock. The one that would pass the limit lists the
folder and deletes the least recently used entries. Readers take no lock.
"""

import errno
import fcntl
import os
import secrets
import shutil
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pdserve.common.errors import UsageError
from pdserve.storage.format import VERSION, entry_of
from pdserve.storage.store import StoreBuffer

USED = struct.Struct("<Q")
BLOCK_BYTES = 4096  # a file takes whole blocks
KEPT_SHARE = 0.9  # of the limit, after an eviction: the folder is listed once for each tenth that is written
ABANDONED_SECONDS = 60.0  # the writer of an older temporary file has died


class _File(NamedTuple):
    used_at: int
    path: str
    size: int


def _on_disk(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


class FolderStore:
    def __init__(self, path: str, limit: int) -> None:
        # Only this subfolder is ever changed. KV gives prompts away, so other users may not read it.
        self._root, self._limit = Path(path).expanduser().absolute() / f"pdserve-kv-v{VERSION}", limit
        self._threads = threading.Lock()  # on NFS, a process's threads share a file lock
        self._touched_at, self._id = 0, secrets.token_hex(8)
        try:
            self._root.mkdir(0o770, parents=True, exist_ok=True)
            self.name = f"file:{self._identify()}"
        except OSError as error:
            raise UsageError(
                f"--hicache-storage-path {path} cannot be used ({error.strerror}): give a folder that this "
                "user may write to"
            ) from None

    def open(self, buffers: Sequence[StoreBuffer]) -> None:
        pass

    def has(self, names: Sequence[str]) -> list[bool]:
        return list(map(self._touch, names))

    def get(self, name: str, buffer: StoreBuffer) -> int:
        with open(self._path(name), "rb") as file:
            return file.readinto(buffer.view)

    def put(self, name: str, buffer: StoreBuffer, length: int) -> None:
        try:
            self._write(self._path(name), buffer.view[:length])
        except OSError as error:
            if error.errno == errno.ENOSPC:
                self._give_way()
            raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def _write(self, path: str, contents: memoryview) -> None:
        if not (file := self._create(unfinished := f"{path}.tmp", len(contents))):
            return
        try:
            with file:
                file.write(contents)
            with suppress(FileNotFoundError):  # it has been evicted already
                os.rename(unfinished, path)
        except OSError:
            with suppress(OSError):
                os.unlink(unfinished)
            raise

    def _give_way(self) -> None:
        """The disk filled up before the limit. Without this, it would never take a new entry again."""
        with self._ledger() as ledger:
            used = self._counted(ledger)
            # Writers fail together, and only the first of them should evict.
            if used is None or shutil.disk_usage(self._root).free < (1 - KEPT_SHARE) / 2 * used:
                os.pwrite(ledger, USED.pack(self._evict(self._limit, KEPT_SHARE)), 0)

    def _touch(self, name: str) -> bool:
        """A file system's own timestamps are too coarse to order a prefix's pages for eviction."""
        self._touched_at = now = max(time.time_ns(), self._touched_at + 1)
        try:
            try:
                os.utime(self._path(name), ns=(now, now))
            except PermissionError:  # only a file's owner may choose its time
                os.utime(self._path(name))
        except FileNotFoundError:
            return False
        return True

    def _identify(self) -> str:
        """A link's target appears whole or not at all, and needs no room on a full disk."""
        if not os.access(self._root, os.W_OK):
            raise PermissionError(0, "Permission denied")
        with suppress(FileExistsError):
            os.symlink(self._id, self._root / "id")
        self._id = os.readlink(self._root / "id")
        return self._id

    @contextmanager
    def _ledger(self) -> Iterator[int]:
        """It is opened afresh, since an operator may empty the folder at any time."""
        self._root.mkdir(0o770, parents=True, exist_ok=True)
        with self._threads:
            descriptor = os.open(self._root / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield descriptor
            finally:
                os.close(descriptor)

    def _counted(self, ledger: int) -> int | None:
        counted = os.pread(ledger, USED.size, 0)
        return USED.unpack(counted)[0] if len(counted) == USED.size else None

    def _create(self, path: str, length: int) -> BinaryIO | None:
        """A file of its final size that the ledger has counted, or None if another worker is writing it."""
        if (size := _on_disk(length)) > self._limit:
            raise OSError(f"an entry of {size:,} bytes is larger than the --hicache-storage-size")
        with self._ledger() as ledger:
            with suppress(FileNotFoundError):
                if time.time() - os.stat(path).st_mtime < ABANDONED_SECONDS:
                    return None
                os.unlink(path)
            used = self._counted(ledger)
            if used is None:  # it may have been emptied, and later workers must find the same name
                self._identify()
            if used is None or used + size > self._limit:
                used = self._evict(min(int(KEPT_SHARE * self._limit), self._limit - size))
            os.pwrite(ledger, USED.pack(used + size), 0)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = open(path, "xb")  # noqa: SIM115
            file.truncate(length)
            return file

    def _evict(self, room: int, share: float = 1.0) -> int:
        """Delete the oldest entries until the rest fit in `room` and in that share. Returns their bytes."""
        entries = defaultdict[str, list[_File]](list)
        for folder in self._root.glob("[0-9a-f][0-9a-f]"):
            for each in os.scandir(folder):
                with suppress(FileNotFoundError):
                    status = each.stat()
                    file = _File(status.st_mtime_ns, each.path, _on_disk(status.st_size))
                    entries[entry_of(each.name)].append(file)
        used = sum(file.size for files in entries.values() for file in files)
        room = min(room, int(share * used))
        for files in sorted(entries.values(), key=max):
            if used <= room:
                break
            for file in files:
                # A temporary file may have been renamed since it was listed.
                for path in dict.fromkeys([file.path, file.path.removesuffix(".tmp")]):
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                used -= file.size
        return used
