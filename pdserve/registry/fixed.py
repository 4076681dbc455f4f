"""A fixed list of workers that serve HTTP themselves. Each is polled for its current identity."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from pdserve.common.errors import Refused
from pdserve.common.net.secret import AccessConfig
from pdserve.common.peers import WorkerInfo
from pdserve.registry.calls import UNREACHED, CallFailed, call
from pdserve.registry.directory import LEASE_SECONDS, read_registration
from pdserve.registry.embedded import SIGNATURE_HEADER
from pdserve.registry.repeater import Repeater

DESCRIBE_PATH = "/registry/self"
DESCRIBE_PROOF = b"describe"  # signed by whoever asks: the answer contains the keys to the worker's memory


class FixedDirectory:
    def __init__(self, urls: Sequence[str], access: AccessConfig) -> None:
        self._access = access
        self._answers: dict[str, tuple[WorkerInfo, float]] = {}  # by URL, with the time when each runs out
        self._pollers = [Repeater(partial(self._poll, url), f"found a worker at {url}") for url in urls]

    @property
    def problem(self) -> str | None:
        return "; ".join(poller.problem for poller in self._pollers if poller.problem) or None

    def listing(self) -> Mapping[str, WorkerInfo]:
        now = time.monotonic()
        return {info.id: info for info, expiry in list(self._answers.values()) if expiry > now}

    def mark_unreachable(self, worker_id: str) -> None:
        for url, (info, _) in list(self._answers.items()):
            if info.id == worker_id:
                self._answers.pop(url, None)

    def close(self) -> None:
        for poller in self._pollers:
            poller.close()

    def _poll(self, url: str) -> str | None:
        try:
            body, headers = call(
                "GET", url, DESCRIBE_PATH, {SIGNATURE_HEADER: self._access.sign(DESCRIBE_PROOF)}
            )
            info = read_registration(body, headers.get(SIGNATURE_HEADER, ""), None, self._access)
        except CallFailed as error:
            hint = "" if error.status else f" (still trying: {UNREACHED.format('worker', 'its URL')})"
            return f"{error}{hint}"
        except Refused as refused:
            return f"the worker at {url} is refused: {refused.message}"
        self._answers[url] = (info, time.monotonic() + LEASE_SECONDS)
        return None
