"""Which transports a worker opens."""

import logging

from pdserve.common.errors import UsageError
from pdserve.transfer.local import open_local
from pdserve.transfer.tcp import open_tcp
from pdserve.transfer.transport import Transport, TransportContext

log = logging.getLogger(__name__)


def open_transports(backend: str, context: TransportContext) -> dict[str, Transport]:
    """The transports for a `--disaggregation-transfer-backend`, by name, the preferred one first."""
    if backend == "tcp":
        return {"tcp": open_tcp(context)}
    if backend == "local":
        return {"local": open_local(context)}
    if backend != "auto":
        raise UsageError(f"there is no transport {backend!r}: choose auto, local or tcp")
    tcp = open_tcp(context)
    try:
        return {"local": open_local(context), "tcp": tcp}
    except UsageError as error:
        log.warning("%s", error)
        return {"tcp": tcp}
