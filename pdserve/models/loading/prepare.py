"""Check that a model suits the workers of this machine, and only then download its weights."""

from collections import Counter
from collections.abc import Sequence

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.system.devices import driver_problem, gib, gpu_memory, host_memory
from pdserve.models.drafts.files import DraftFiles, describe_drafter, fetch_drafter
from pdserve.models.loading.files import ModelFiles, fetch_weights
from pdserve.models.spec import ModelSpec


def serving_dtype(model: ModelConfig, spec: ModelSpec, on_gpu: bool) -> str:
    if model.dtype != "auto":
        return model.dtype
    if not on_gpu:
        return "float32"
    return "float16" if spec.stored_dtype == "float16" else "bfloat16"


def weight_bytes(model: ModelConfig, spec: ModelSpec, draft: DraftFiles | None, on_gpu: bool) -> int:
    """Roughly, summed over one worker's ranks."""
    wide = 4 if serving_dtype(model, spec, on_gpu) == "float32" else 2
    in_layers = 1 if model.quantization or spec.stored_fp8 else wide
    others = spec.embedding_parameters + (draft.parameters if draft else 0)
    return spec.layer_parameters * in_layers + others * wide


def prepare_weights(
    model: ModelConfig, files: ModelFiles, workers: Sequence[EngineConfig], speculation: SpeculationConfig
) -> DraftFiles | None:
    """Put the model's and the drafter's weights on disk, and return the drafter if it has a model."""
    for worker in workers:
        files.spec.check_sizes(worker.tp_size, worker.ep_size)
    draft = describe_drafter(speculation, model, files, [worker.tp_size for worker in workers])
    _check_memory(model, files.spec, draft, workers)
    if draft:  # first, because it is the smaller download
        fetch_drafter(draft)
    if files.source:
        fetch_weights(files.source)
    return draft


def _check_memory(
    model: ModelConfig, spec: ModelSpec, draft: DraftFiles | None, workers: Sequence[EngineConfig]
) -> None:
    """Against each device's total. What is free is checked at loading, as it may change until then."""
    gpus = gpu_memory() if any(worker.device != "cpu" for worker in workers) else []
    totals = {"cpu": host_memory()[1]} | {f"cuda:{index}": size for index, size in enumerate(gpus)}
    needed: Counter[str] = Counter()
    for worker in workers:
        on_gpu = worker.device == "cuda" or (worker.device == "auto" and bool(gpus))
        for rank in range(worker.tp_size):
            index = worker.base_gpu_id + rank * worker.gpu_id_step
            if on_gpu and index >= len(gpus):
                remedy = driver_problem() or (
                    "check the driver, CUDA_VISIBLE_DEVICES, --base-gpu-id and --tp-size, or use --device cpu"
                )
                raise UsageError(f"GPU {index} was asked for but the driver shows {len(gpus)}: {remedy}")
            share = weight_bytes(model, spec, draft, on_gpu) // worker.tp_size
            needed[f"cuda:{index}" if on_gpu else "cpu"] += share
    for device, size in needed.items():
        if size > totals[device]:
            raise UsageError(
                f"the weights need {gib(size)} on {device}, which has {gib(totals[device])}: use a smaller "
                "model, fewer workers on it, more GPUs with --tp-size, a 16-bit --dtype or --quantization fp8"
            )
