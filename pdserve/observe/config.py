"""The settings of logs, metrics and crash dumps."""

from dataclasses import dataclass
from typing import Literal

from pdserve.common.config.field import port_setting, setting


@dataclass(frozen=True)
class ObserveConfig:
    """Logs and metrics"""

    log_format: Literal["text", "json"] = setting("text", "json writes one object a line.")
    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "The least severe line to log.")
    disable_request_log: bool = setting(False, "Do not log a line for each request.")
    protect_metrics: bool = setting(False, "Make a router's /metrics need the API key too.")
    metrics_port: int | None = port_setting(
        None, "A worker serves /metrics, /health and /live on this port; 0 takes a free one."
    )
    crash_dump_folder: str | None = setting(
        None, "A worker that dies leaves a file here about its recent requests, without their tokens."
    )
    torch_profiler_dir: str | None = setting(
        None, "Allow /start_profile, and have each worker write its traces under this folder."
    )
