"""Models with several kinds of layers on the Triton kernels, in the interpreter, padded as in CUDA graphs."""

import pytest
import torch

from pdserve.engine import engine
from pdserve.engine.execution import graphs
from pdserve.engine.execution.graphs import CudaGraphs
from pdserve.kernels.cuda.backend import CudaKernels
from tests.engine.driving import start_engine
from tests.kernels.test_rounds import UNCAPTURABLE, Operations
from tests.models.test_architectures import TOLERANCE, VARIANTS, logit_error
from tests.support.models import Reference, make_model, random_prompt

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

# The interpreter takes seconds for each layer, so these are smaller still than the variants.
NARROW = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALLER = {
    "qwen3.5": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16},
    "gemma 4 small": {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "vocab_size_per_layer_input": 16}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows hold whatever was in memory
@pytest.mark.parametrize("variant", SMALLER)
def test_padded_steps_give_transformers_logits_and_could_be_captured(variant, tmp_path, monkeypatch):
    kind, overrides = VARIANTS[variant]
    folder = make_model(tmp_path, kind, **overrides | NARROW | SMALLER[variant])
    monkeypatch.setattr(engine, "_kernels", lambda limits, device, *_: CudaKernels(limits, device))
    padding, operations = start_engine(folder, max_running_requests=2), Operations()

    def replay(_, shape):
        with operations:
            padding.runner._forward(shape)

    monkeypatch.setattr(graphs, "GRAPH_CHUNKS", 2)
    monkeypatch.setattr(CudaGraphs, "__bool__", lambda _: True)
    monkeypatch.setattr(CudaGraphs, "replay", replay)
    reference, prompt = Reference(folder), random_prompt(variant, 27, vocab_size=16)
    for _ in ("cold", "from the prefix cache"):
        assert logit_error(padding, reference, prompt, count=2) < TOLERANCE
    assert padding.scheduler.counters.prompt_tokens_cached == 16
    assert operations.seen and not UNCAPTURABLE & {name for name, _ in operations.seen}
