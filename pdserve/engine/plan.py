"""The device, dtypes, KV layouts and limits, derived from the settings before any tensor is allocated."""

import hashlib
import logging
from dataclasses import replace

import torch

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.layout import PoolLayout
from pdserve.common.system.devices import why_no_gpu
from pdserve.common.system.memory import KV_REGION
from pdserve.engine.speculation.loading import draft_pools
from pdserve.kernels.interface import KernelLimits
from pdserve.kernels.reference.linear import FP8
from pdserve.models.experts.sizes import rank_share
from pdserve.models.formats.sizing import served_name
from pdserve.models.loading.files import describe_model
from pdserve.models.loading.fingerprint import describe_spec
from pdserve.models.loading.prepare import prepare_weights, serving_dtype, weight_bytes
from pdserve.models.loading.weights import Precision

log = logging.getLogger(__name__)

GPU_CHUNK_TOKENS, CPU_CHUNK_TOKENS = 8192, 512

Pools = dict[str, tuple[PoolLayout, torch.dtype]]  # by region; all share their page numbers


def choose_device(config: EngineConfig, local_rank: int = 0) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    last = config.base_gpu_id + (config.local_ranks - 1) * config.gpu_id_step
    if last >= torch.cuda.device_count():
        cause = None if torch.cuda.is_available() else why_no_gpu(torch.version.cuda)
        remedy = "check the driver, CUDA_VISIBLE_DEVICES, --base-gpu-id and --tp-size, or use --device cpu"
        raise UsageError(
            f"GPU {last} was asked for but torch {torch.__version__} sees {torch.cuda.device_count()}: "
            f"{cause or remedy}"
        )
    return torch.device("cuda", config.base_gpu_id + local_rank * config.gpu_id_step)


def warn_of_unused_gpu(config: EngineConfig) -> None:
    """Say why `--device auto` takes the CPU, if the machine or the flags suggest that a GPU was meant."""
    if config.device != "auto" or torch.cuda.is_available():
        return
    cause = why_no_gpu(torch.version.cuda)
    if not cause and config.presumes_gpu:
        cause = "the flags are for a GPU, but torch sees none: check it with `pdserve doctor`"
    if cause:
        log.warning(
            "RUNNING ON THE CPU, which is far slower: %s. --device cuda makes this an error, and "
            "--device cpu silences it",
            cause,
        )


def _chunk_tokens(config: EngineConfig, device: torch.device, context_length: int) -> int:
    size = config.chunked_prefill_size
    if size is None:
        return GPU_CHUNK_TOKENS if device.type == "cuda" else CPU_CHUNK_TOKENS
    return context_length if size == -1 else size


class EnginePlan:
    def __init__(
        self, model: ModelConfig, config: EngineConfig, speculation: SpeculationConfig, device: torch.device
    ) -> None:
        on_gpu = device.type == "cuda"
        placed = replace(config, device="cuda" if on_gpu else "cpu")
        self.files = files = describe_model(model)
        self.draft = draft = prepare_weights(model, files, [placed], speculation)
        spec, context_length = files.spec, files.card.context_length
        dtype = getattr(torch, serving_dtype(model, spec, on_gpu))
        kv_dtype = dtype if model.kv_cache_dtype == "auto" else FP8
        self.precision = Precision(dtype, model.quantization, spec.quantization, kv_dtype == FP8)
        # A draft model's KV lies in the first group's pages, so that group has to keep them all.
        keeps_all = draft and None not in spec.layer_windows.values()
        self.groups = spec.cache_groups(frees_windows=not keeps_all, element_bytes=kv_dtype.itemsize)
        layout = spec.pool_layout(self.groups, config.page_size, kv_dtype.itemsize)
        self.pools: Pools = {KV_REGION: (layout, kv_dtype)}
        self.pools |= draft_pools(draft, config.page_size, dtype, kv_dtype) if draft else {}
        self.chunk_tokens = _chunk_tokens(config, device, context_length)
        sequences = config.max_running_requests
        self.limits = KernelLimits(
            self.chunk_tokens + sequences,
            sequences,
            context_length,
            config.prefill_attention_backend,
            config.enable_deterministic_inference,
            has_lookahead=bool(files.vision and files.vision.both_ways != "no"),
        )
        self.weight_bytes = int(weight_bytes(model, spec, draft, on_gpu) * rank_share(model, spec, config))
        self.weight_bytes += files.vision.parameters * dtype.itemsize if files.vision else 0

    def fingerprint(self, weights: str, drafter: str) -> dict[str, str]:
        """What two workers must agree on before they share pages."""
        spec, tokenizer = self.files.spec, self.files.card.tokenizer_json
        pool, kv_dtype = self.pools[KV_REGION]
        layout = pool.groups[0]
        shapes = [(spec.kv_heads, layout.head_dim)] if spec.latent else spec.head_shapes
        heads = " or ".join(f"{count} heads of {size}" for count, size in shapes)
        return {
            "weights": weights,
            "expert routing": "none",  # unless the spec has experts
            "implementation": "native",  # unless the spec names another
            **describe_spec(spec),
            "tokenizer": hashlib.sha256(tokenizer.encode()).hexdigest()[:16] if tokenizer else "none",
            "dtype": str(self.precision.dtype).removeprefix("torch."),
            "KV dtype": str(kv_dtype).removeprefix("torch."),
            "quantization": served_name(spec, self.precision.flag),
            "page size": str(layout.page_size),
            "KV shape": f"{spec.layers} layers of {heads}",
            "draft model": drafter,
            **({"image settings": self.files.vision.fingerprint} if self.files.vision else {}),
        }
