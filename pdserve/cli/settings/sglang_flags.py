"""SGLang's flags that pdserve has no use for: each is accepted if it is harmless, or refused by name."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from pdserve.cli.settings.options import flag
from pdserve.common.config.field import setting
from pdserve.common.errors import UsageError

log = logging.getLogger(__name__)


def _harmless(default: Any, *aliases: str) -> Any:
    return setting(default, "", *aliases, hidden=True)


def _unsupported(default: Any, reason: str, *aliases: str) -> Any:
    """Any value but the default is refused."""
    return setting(default, reason, *aliases, hidden=True)


@dataclass(frozen=True)
class _CheckedFlags:
    def __post_init__(self) -> None:
        refused = [
            f"{flag(field.name)} ({reason})"
            for field in dataclasses.fields(self)
            if (reason := field.metadata["setting"].help) and getattr(self, field.name) != field.default
        ]
        if refused:
            pronoun = "them" if len(refused) > 1 else "it"
            raise UsageError(f"pdserve lacks {', '.join(refused)}: leave {pronoun} out")


NO_DEEPEP = "use --moe-a2a-backend nccl or nixl"


@dataclass(frozen=True)
class SglangWorkerFlags(_CheckedFlags):
    """SGLang"""

    trust_remote_code: bool = _harmless(False)  # a model's own code is never run
    enable_metrics: bool = _harmless(False)
    enable_cache_report: bool = _harmless(False)
    enable_mixed_chunk: bool = _harmless(False)
    skip_server_warmup: bool = _harmless(False)
    random_seed: int | None = _harmless(None)
    log_level_http: str | None = _harmless(None)
    decode_log_interval: int | None = _harmless(None)
    cuda_graph_max_bs: int | None = _harmless(None)
    attention_backend: str | None = _harmless(None)
    decode_attention_backend: str | None = _harmless(None)
    hicache_write_policy: str | None = _harmless(None)
    hicache_io_backend: str | None = _harmless(None)
    hicache_mem_layout: str | None = _harmless(None)
    hicache_storage_prefetch_policy: str | None = _harmless(None)

    enable_deepep_moe: bool = _unsupported(False, NO_DEEPEP)
    deepep_mode: str = _unsupported("auto", NO_DEEPEP)
    disaggregation_transport: str | None = _unsupported(None, "--disaggregation-transfer-backend chooses")


@dataclass(frozen=True)
class SglangRouterFlags(_CheckedFlags):
    """SGLang"""

    pd_disaggregation: bool = _harmless(False)
    mini_lb: bool = _harmless(False)
    prefill_bootstrap_ports: str | None = _harmless(None)
    prefill_policy: str | None = _harmless(None)
    decode_policy: str | None = _harmless(None)
    prometheus_host: str | None = _harmless(None)
    prometheus_port: int | None = _harmless(None)

    service_discovery: bool = _unsupported(False, "workers register themselves, with --registry")

    def explain(self) -> None:
        if self.prefill_policy or self.decode_policy:
            log.warning("--prefill-policy and --decode-policy are ignored: --policy chooses in both pools")
        if self.prometheus_host or self.prometheus_port:
            log.warning("SGLang's --prometheus flags are ignored: /metrics is on --port")
