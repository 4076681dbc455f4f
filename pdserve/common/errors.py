"""Errors that are meant to be read by an operator or a client."""

ERROR_PREFIX = "pdserve: error: "


class UsageError(Exception):
    """Something the operator can fix. The message is one line, and names the cause and the remedy."""


class Refused(Exception):
    """A request that will not be served, with the HTTP status that says why."""

    def __init__(self, status: int, message: str, param: str | None = None, retry_after: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.retry_after = retry_after  # seconds, for a 429 or a 503
