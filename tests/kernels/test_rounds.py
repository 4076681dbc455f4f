"""Rounds of speculation on the Triton kernels, in the interpreter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pdserve.common.request import Sampling
from pdserve.engine import engine
from pdserve.engine.execution.inputs import Shape
from pdserve.kernels.cuda.backend import CudaKernels
from tests.engine.driving import start_engine
from tests.engine.speculation.driving import complete, prompt_of
from tests.engine.speculation.heads import random_head
from tests.engine.speculation.recording import on_drafts
from tests.support.models import Reference, make_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

# These wait for the device, or copy from the host's memory; a CUDA graph can do neither.
UNCAPTURABLE = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "lift_fresh"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        shapes = [arg.shape for arg in args if isinstance(arg, torch.Tensor)]
        self.seen.append((func.overloadpacket.__name__, shapes))
        return func(*args, **kwargs or {})


@pytest.mark.slow
def test_eagle_drafts_and_output_in_padded_rounds(tmp_path, monkeypatch):
    target = make_model(tmp_path / "target", vocab_size=12, num_hidden_layers=1)
    reference, made, rounds = Reference(target), [], []
    head, prompts = random_head(reference.model, [1, 3, 4, 7, 8, 11]), [prompt_of(0, n) for n in (2, 14, 15)]
    monkeypatch.setattr(engine, "_kernels", lambda limits, device, *_: CudaKernels(limits, device))
    on_drafts(monkeypatch.setattr, lambda *row: made.append(row))
    drafting = start_engine(
        target,
        speculative_algorithm="EAGLE3",
        speculative_draft_model_path=head.save(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 0, 0]),
        speculative_num_draft_tokens=2,
        disable_adaptive_speculation=True,
    )
    runner, draft_and_verify = drafting.runner, drafting.runner._verifier._draft_and_verify

    def watched(shape):
        with Operations() as operations:
            draft_and_verify(shape)
        rounds.append((shape, operations.seen))

    runner._row_buckets, runner._verifier._draft_and_verify = [4], watched
    replies = complete(drafting, [(prompt, Sampling(5, seed)) for seed, prompt in enumerate(prompts)])
    assert [tokens for tokens, _, _ in replies] == [reference.greedy(prompt, 5) for prompt in prompts]
    for seed, position, drafts in made:
        tokens = (prompts[seed] + replies[seed][0])[:position]
        assert drafts == head.drafts(reference.model, tokens, len(drafts), (0, 0, 0))
    assert len(made) > 3 and rounds[0][0] == Shape(12, 0, 4)
    assert not UNCAPTURABLE & {name for _, seen in rounds for name, _ in seen}
    assert all(seen == rounds[0][1] for shape, seen in rounds if shape == rounds[0][0])
