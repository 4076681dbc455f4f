"""What follows from the settings and the model's files, worked out before any tensor is made."""

import hashlib

import torch

from pdserve.common.config import EngineConfig, ModelConfig
from pdserve.common.errors import UsageError
from pdserve.common.layout import KVLayout
from pdserve.common.memory import KV_REGION
from pdserve.common.speculation import SpeculationConfig
from pdserve.engine.speculation.loading import draft_pools
from pdserve.kernels.interface import KernelLimits
from pdserve.kernels.reference.linear import FP8
from pdserve.models.draft_files import open_drafter
from pdserve.models.files import ModelFiles, open_model
from pdserve.models.rope import describe_rope
from pdserve.models.weights import Precision

GPU_CHUNK_TOKENS, CPU_CHUNK_TOKENS = 8192, 512

Pools = dict[str, tuple[KVLayout, torch.dtype]]  # by region; all share their page numbers


def choose_device(config: EngineConfig, rank: int = 0) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    last = config.base_gpu_id + (config.tp_size - 1) * config.gpu_id_step
    if last >= torch.cuda.device_count():
        raise UsageError(
            f"GPU {last} was asked for but torch {torch.__version__} sees {torch.cuda.device_count()}: check "
            "the driver, CUDA_VISIBLE_DEVICES, --base-gpu-id and --tp-size, or use --device cpu"
        )
    return torch.device("cuda", config.base_gpu_id + rank * config.gpu_id_step)


def _choose_dtype(config: ModelConfig, files: ModelFiles, device: torch.device) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if files.spec.stored_dtype == "float16" else torch.bfloat16


def _chunk_tokens(config: EngineConfig, device: torch.device, context_length: int) -> int:
    size = config.chunked_prefill_size
    if size is None:
        return GPU_CHUNK_TOKENS if device.type == "cuda" else CPU_CHUNK_TOKENS
    return context_length if size == -1 else size


class Blueprint:
    def __init__(
        self, model: ModelConfig, config: EngineConfig, speculation: SpeculationConfig, device: torch.device
    ) -> None:
        self.files = files = open_model(model)
        spec, context_length = files.spec, files.card.context_length
        spec.check_sizes(config.tp_size, config.ep_size)
        self.draft = draft = open_drafter(speculation, model, files, config.tp_size)
        dtype = _choose_dtype(model, files, device)
        kv_dtype = dtype if model.kv_cache_dtype == "auto" else FP8
        self.precision = Precision(dtype, bool(model.quantization), spec.scale_block)
        self.pools: Pools = {KV_REGION: (spec.kv_layout(config.page_size, kv_dtype.itemsize), kv_dtype)}
        self.pools |= draft_pools(draft, config.page_size, dtype, kv_dtype) if draft else {}
        self.chunk_tokens = _chunk_tokens(config, device, context_length)
        sequences = config.max_running_requests
        self.limits = KernelLimits(
            self.chunk_tokens + sequences, sequences, context_length, config.prefill_attention_backend
        )
        self._is_fp8 = bool(model.quantization) or spec.stored_fp8
        wide_bytes = (spec.embedding_parameters + (draft.parameters if draft else 0)) * dtype.itemsize
        layer_bytes = spec.layer_parameters * (1 if self._is_fp8 else dtype.itemsize)
        self.weight_bytes = (layer_bytes + wide_bytes) // config.tp_size  # of one rank

    def fingerprint(self, weights: str, drafter: str) -> dict[str, str]:
        """What two workers must agree on before they share pages."""
        spec, tokenizer = self.files.spec, self.files.card.tokenizer_json
        layout, kv_dtype = self.pools[KV_REGION]
        return {
            "weights": weights,
            "rope": describe_rope(spec.rope),
            "norm epsilon": str(spec.norm_eps),
            "sliding window": str(spec.window or "none"),
            "attention heads": str(spec.heads),
            "expert routing": repr(spec.experts.routing) if spec.experts else "none",
            "tokenizer": hashlib.sha256(tokenizer.encode()).hexdigest()[:16] if tokenizer else "none",
            "dtype": str(self.precision.dtype).removeprefix("torch."),
            "KV dtype": str(kv_dtype).removeprefix("torch."),
            "quantization": "fp8" if self._is_fp8 else "none",
            "page size": str(layout.page_size),
            "KV shape": f"{spec.layers} layers of {spec.kv_heads} heads of {layout.head_dim}",
            "draft model": drafter,
        }
