"""The registry in etcd: one signed key for each worker, which lives as long as the worker's lease.

A router lists the keys, watches for a few seconds, and lists again. So a watch that has silently
broken, or an etcd that has restarted empty, misleads it only briefly. While etcd is down, the last
listing is used.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from pdserve.common.errors import Refused
from pdserve.common.net.secret import AccessConfig
from pdserve.common.peers import WorkerInfo
from pdserve.registry.directory import LEASE_SECONDS, read_registration
from pdserve.registry.etcd.client import CALL_SECONDS, EtcdClient, EtcdFailed
from pdserve.registry.etcd.location import EtcdLocation
from pdserve.registry.repeater import Repeater

log = logging.getLogger(__name__)

RECORD_VERSION = 1
WATCH_SECONDS = 4.0
UNREACHABLE_SECONDS = LEASE_SECONDS + 2  # by then a dead worker's key has expired


class _Record(msgspec.Struct):
    version: int
    worker: msgspec.Raw  # the bytes that were signed
    signature: str


def announce_in_etcd(location: EtcdLocation, info: WorkerInfo, access: AccessConfig) -> Repeater:
    """Keep a worker's key in etcd, and remove it on closing."""
    client, lease = EtcdClient(location), 0
    body = msgspec.json.encode(info)
    key = location.prefix + info.id.encode()
    record = msgspec.json.encode(_Record(RECORD_VERSION, msgspec.Raw(body), access.sign(body)))

    def renew() -> str | None:
        nonlocal lease
        try:
            if not (lease and client.refresh(lease)):
                lease = client.grant(round(LEASE_SECONDS))
            if not client.has(key, lease):
                client.put(key, record, lease)
        except EtcdFailed as error:
            return f"the lease was not renewed: {error}"
        return None

    def revoke() -> None:
        with suppress(EtcdFailed):
            if lease:
                client.revoke(lease)
        client.close()

    return Repeater(renew, f"registered in etcd at {location} as {key.decode()}", revoke)


class EtcdDirectory:
    def __init__(self, location: EtcdLocation, access: AccessConfig) -> None:
        self._client = EtcdClient(location)
        self._prefix = location.prefix
        self._access = access
        self._revision: int | None = None
        self._records: dict[bytes, bytes] = {}
        # Each record's worker, or why it is ignored. Another thread reads it, so it is never mutated.
        self._parsed: dict[tuple[bytes, bytes], WorkerInfo | str] = {}
        self._unreachable_until: dict[str, float] = {}
        self._follower = Repeater(self._follow, f"following {location.prefix.decode()} in etcd at {location}")

    @property
    def problem(self) -> str | None:
        refusals = (parsed for parsed in self._parsed.values() if isinstance(parsed, str))
        return self._follower.problem or next(refusals, None)

    def listing(self) -> Mapping[str, WorkerInfo]:
        now = time.monotonic()
        self._unreachable_until = {
            name: until for name, until in self._unreachable_until.items() if until > now
        }
        listed = (parsed for parsed in self._parsed.values() if isinstance(parsed, WorkerInfo))
        return {info.id: info for info in listed if info.id not in self._unreachable_until}

    def mark_unreachable(self, worker_id: str) -> None:
        self._unreachable_until[worker_id] = time.monotonic() + UNREACHABLE_SECONDS

    def close(self) -> None:
        self._follower.close()
        self._client.close()  # which cuts the watch short
        self._follower.wait(2 * CALL_SECONDS)  # no thread may be inside gRPC when Python shuts down

    def _follow(self) -> str | None:
        after, self._revision = self._revision, None
        try:
            for key, value in () if after is None else self._client.watch(self._prefix, after, WATCH_SECONDS):
                self._records.pop(key, None)
                if value is not None:
                    self._records[key] = value
                self._parse_records()
            self._records, self._revision = self._client.read(self._prefix)
        except EtcdFailed as error:
            return f"the list of workers is not being updated: {error}"
        self._parse_records()
        return None

    def _parse_records(self) -> None:
        self._parsed = {pair: self._parsed.get(pair) or self._read(*pair) for pair in self._records.items()}

    def _read(self, key: bytes, value: bytes) -> WorkerInfo | str:
        try:
            record = msgspec.json.decode(value, type=_Record)
            if record.version != RECORD_VERSION:
                raise Refused(400, f"its format has version {record.version}, not {RECORD_VERSION}")
            return read_registration(bytes(record.worker), record.signature, None, self._access)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, Refused) as error:
            problem = f"the key {key.decode(errors='replace')[:200]} in etcd is ignored: {error}"
            log.warning("%s", problem)
            return problem
