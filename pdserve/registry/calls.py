"""Blocking HTTP calls to another pdserve process."""

import http.client
import json
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from pdserve.common.errors import UsageError

TIMEOUT_SECONDS = 5.0
MAX_ANSWER_BYTES = 16 << 20
UNREACHED = "start the {}, with --host 0.0.0.0 if it is on another machine, or check {}"


class CallResponse(NamedTuple):
    body: bytes
    headers: http.client.HTTPMessage


class CallFailed(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status  # 0 if nothing answered


def parse_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise UsageError(f"{url} is not a server's URL: write it like http://10.0.0.1:30000")


def call(
    method: str, url: str, path: str, headers: Mapping[str, str], body: bytes | None = None
) -> CallResponse:
    """It uses no proxy and follows no redirect: a cluster's own traffic goes only where it was sent."""
    parts = parse_url(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    try:
        with closing(kind(parts.netloc, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, parts.path.rstrip("/") + path, body, dict(headers))
            response = connection.getresponse()
            answer = CallResponse(response.read(MAX_ANSWER_BYTES), response.headers)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise CallFailed(0, f"cannot reach {url}: {getattr(error, 'strerror', None) or error}") from None
    if response.status == 200:
        return answer
    try:
        reason = json.loads(answer.body)["error"]["message"]
    except (ValueError, KeyError, TypeError):
        reason = f"HTTP {response.status}; is that pdserve?"
    raise CallFailed(response.status, f"{url} refuses: {reason}")
