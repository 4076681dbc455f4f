"""Check that a model suits the workers of this machine, and only then download its weights."""

from collections import Counter
from collections.abc import Sequence

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.common.layout import stage_layers
from pdserve.common.peers import MAX_RANKS
from pdserve.common.system.devices import driver_problem, gib, gpu_memory, host_memory
from pdserve.models.drafts.files import DraftFiles, describe_drafter, fetch_drafter
from pdserve.models.experts.sizes import check_nixl_worker, rank_share
from pdserve.models.formats.sizing import layer_bytes, layouts
from pdserve.models.loading.deterministic import check_deterministic
from pdserve.models.loading.files import ModelFiles, fetch_weights
from pdserve.models.loading.layouts import check_topology, most_stages
from pdserve.models.spec import ModelSpec

WEIGHTS_SHARE = 0.85  # of a card, in a layout that is recommended: the rest is for KV and working memory


def serving_dtype(model: ModelConfig, spec: ModelSpec, on_gpu: bool) -> str:
    if model.dtype != "auto":
        return model.dtype
    if not on_gpu:
        return "float32"
    return "float16" if spec.stored_dtype == "float16" else "bfloat16"


def weight_bytes(model: ModelConfig, spec: ModelSpec, draft: DraftFiles | None, on_gpu: bool) -> int:
    """Roughly, summed over one worker's ranks."""
    wide = 4 if serving_dtype(model, spec, on_gpu) == "float32" else 2
    drafter = draft.weight_bytes(model.quantization, wide) if draft else 0
    return layer_bytes(spec, model.quantization, wide) + spec.embedding_parameters * wide + drafter


def prepare_weights(
    model: ModelConfig, files: ModelFiles, workers: Sequence[EngineConfig], speculation: SpeculationConfig
) -> DraftFiles | None:
    """Put the model's and the drafter's weights on disk, and return the drafter if it has a model."""
    for worker in workers:
        check_topology(files.spec, worker)
        if worker.moe_a2a_backend == "nixl":
            on_gpu = worker.device == "cuda" or (worker.device == "auto" and bool(gpu_memory()))
            check_nixl_worker(worker, on_gpu, serving_dtype(model, files.spec, on_gpu))
    check_deterministic(model, files.spec, workers)
    draft = describe_drafter(speculation, model, files, [worker.topology.attn_tp for worker in workers])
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
        share = int(weight_bytes(model, spec, draft, on_gpu) * rank_share(model, spec, worker))
        for rank in range(worker.local_ranks):
            index = worker.base_gpu_id + rank * worker.gpu_id_step
            if on_gpu and index >= len(gpus):
                remedy = driver_problem() or (
                    "check the driver, CUDA_VISIBLE_DEVICES, --base-gpu-id and --tp-size, or use --device cpu"
                )
                raise UsageError(f"GPU {index} was asked for but the driver shows {len(gpus)}: {remedy}")
            needed[f"cuda:{index}" if on_gpu else "cpu"] += share
    for device, size in needed.items():
        if size > totals[device]:
            packing = "" if spec.quantization else ", a quantised one or --quantization fp8"
            remedy = f"use fewer workers, a 16-bit --dtype, or a smaller model{packing}"
            if device != "cpu":
                remedy = _gpu_remedy(model, spec, draft, totals[device])
            whose = f" for {len(workers)} workers" * (device == "cpu" and len(workers) > 1)
            raise UsageError(
                f"the weights need {gib(size)}{whose} on {device}, which has {gib(totals[device])}: {remedy}"
            )


def _gpu_remedy(model: ModelConfig, spec: ModelSpec, draft: DraftFiles | None, card_bytes: int) -> str:
    total = weight_bytes(model, spec, draft, on_gpu=True)
    smaller = "a smaller model" if spec.quantization or model.quantization else "--quantization fp8"
    fitting = []  # the GPUs, stages and flags of each layout that holds them
    for stages in range(1, most_stages(spec) + 1):
        share = max(map(len, stage_layers(spec.cuts, stages))) / spec.layers
        for size, flags in layouts(spec).items():
            if total * share / size <= WEIGHTS_SHARE * card_bytes and size * stages <= MAX_RANKS:
                fitting.append((size * stages, stages, flags + f" --pp-size {stages}" * (stages > 1)))
    if not fitting:
        return f"no layout holds all {gib(total)} on such GPUs, so use larger ones or {smaller}"
    count, stages, flags = min(fitting)
    if count == 1:
        return f"give each worker a GPU of its own, or use {smaller}"
    if stages > 1 and (flat := [each for each in fitting if each[1] == 1]):
        flags += f", or {min(flat)[2]} without a pipeline, which is better for decode"
    hosts = ", with --nnodes for several hosts" * (count > len(gpu_memory()))
    return f"the smallest layout that holds them is {flags}: give that{hosts}, or use {smaller}"
