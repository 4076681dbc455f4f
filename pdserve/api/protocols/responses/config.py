"""The limits of the store behind `previous_response_id`."""

from dataclasses import dataclass

from pdserve.common.config.field import setting


@dataclass(frozen=True)
class ResponseStoreConfig:
    """Stored responses"""

    response_store_bytes: int = setting(
        256 << 20, "Memory for /v1/responses' stored conversations. 0 stores nothing.", minimum=0
    )
    response_store_count: int = setting(100_000, "Maximum stored responses.", minimum=1)
    response_store_ttl: float = setting(86400.0, "Seconds for which a response is stored.", minimum=0.1)
