"""The registry inside a router. Workers renew a lease over HTTP, so a restarted router refills by itself."""

import logging
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

import msgspec

from pdserve.common.errors import Refused, UsageError
from pdserve.common.peers import WorkerInfo
from pdserve.common.secret import AccessConfig
from pdserve.registry.directory import LEASE_SECONDS, RENEW_SECONDS

log = logging.getLogger(__name__)

REGISTER_PATH = "/registry/workers"
SIGNATURE_HEADER = "X-Pdserve-Signature"
MAX_WORKERS = 4096
MAX_REGISTRATION_BYTES = 4 << 20


class EmbeddedDirectory:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._leases: dict[str, tuple[WorkerInfo, float]] = {}

    def renew(self, info: WorkerInfo) -> None:
        if info.id not in self._leases and len(self._leases) >= MAX_WORKERS:
            raise Refused(429, f"The registry already holds {MAX_WORKERS} workers.")
        self._leases[info.id] = (info, self._clock() + LEASE_SECONDS)

    def listing(self) -> Mapping[str, WorkerInfo]:
        now = self._clock()
        self._leases = {name: lease for name, lease in self._leases.items() if lease[1] > now}
        return {name: info for name, (info, _) in self._leases.items()}

    def doubt(self, worker_id: str) -> None:
        self._leases.pop(worker_id, None)


def router_host(url: str) -> str:
    """The host in a `--registry` URL, which is checked."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise UsageError(f"--registry {url} is not a router's URL: write it like http://10.0.0.1:30000")


class HttpAnnouncer:
    """Keeps a worker's lease at a router, from a thread of its own."""

    def __init__(self, url: str, info: WorkerInfo, access: AccessConfig) -> None:
        self._url = url
        self._body = msgspec.json.encode(info)
        self._headers = {"Content-Type": "application/json", SIGNATURE_HEADER: access.sign(self._body)}
        self._stopped = threading.Event()
        # A cluster's own traffic must not go through the proxy that its hosts use for the internet.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        threading.Thread(target=self._run, name="registry", daemon=True).start()

    def close(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        reported: str | None = ""
        while not self._stopped.is_set():
            problem = self._renew()
            if problem != reported:
                reported = problem
                log.log(logging.WARNING if problem else logging.INFO, problem or f"registered at {self._url}")
            self._stopped.wait(RENEW_SECONDS)

    def _renew(self) -> str | None:
        request = urllib.request.Request(self._url.rstrip("/") + REGISTER_PATH, self._body, self._headers)
        try:
            self._opener.open(request, timeout=LEASE_SECONDS).close()
        except urllib.error.HTTPError as error:
            with error:
                return f"{self._url} refuses this worker: {_reason(error)}"
        except Exception as error:  # whatever answers there, the lease must go on being tried
            return (
                f"cannot reach the registry at {self._url} ({getattr(error, 'reason', error)}); trying again"
            )
        return None


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return str(msgspec.json.decode(error.read(65536))["error"]["message"])
    except (OSError, msgspec.DecodeError, KeyError, TypeError):
        return f"HTTP {error.code}; is that a pdserve router?"
