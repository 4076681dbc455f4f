"""Rounds of speculation on the Triton kernels, in the interpreter."""

from functools import partial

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
from tests.engine.speculation.mtp_heads import model_with_head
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


def check_padded_rounds(target, reference, expected_drafts, monkeypatch, lengths, count, **settings):
    made, rounds, prompts = [], [], [prompt_of(0, length) for length in lengths]
    monkeypatch.setattr(engine, "_kernels", lambda limits, device, *_: CudaKernels(limits, device))
    on_drafts(monkeypatch.setattr, lambda *row: made.append(row))
    drafting = start_engine(
        target, speculative_num_draft_tokens=2, disable_adaptive_speculation=True, **settings
    )
    runner, draft_and_verify = drafting.runner, drafting.runner._verifier._draft_and_verify

    def watched(shape):
        with Operations() as operations:
            draft_and_verify(shape)
        rounds.append((shape, operations.seen))

    runner._row_buckets, runner._verifier._draft_and_verify = [4], watched
    replies = complete(drafting, [(prompt, Sampling(count, seed)) for seed, prompt in enumerate(prompts)])
    assert [tokens for tokens, _, _ in replies] == [reference.greedy(prompt, count) for prompt in prompts]
    for seed, position, drafts in made:
        assert drafts == expected_drafts((prompts[seed] + replies[seed][0])[:position], len(drafts))
    assert len(made) >= len(prompts) and rounds[0][0].chunks >= len(prompts)
    assert not UNCAPTURABLE & {name for _, seen in rounds for name, _ in seen}
    assert all(seen == rounds[0][1] for shape, seen in rounds if shape == rounds[0][0])
    return made, rounds


@pytest.mark.slow
def test_eagle_drafts_and_output_in_padded_rounds(tmp_path, monkeypatch):
    target = make_model(tmp_path / "target", vocab_size=12, num_hidden_layers=1)
    reference = Reference(target)
    head = random_head(reference.model, [1, 3, 4, 7, 8, 11])
    path = head.save(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 0, 0])
    expected = partial(head.drafts, reference.model, taps=(0, 0, 0))
    settings = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": path}
    made, rounds = check_padded_rounds(target, reference, expected, monkeypatch, (2, 14, 15), 5, **settings)
    assert len(made) > 3 and rounds[0][0] == Shape(12, 0, 4)


@pytest.mark.slow
def test_a_multi_token_head_with_latent_attention_and_experts(tmp_path, monkeypatch):
    experts = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    model = model_with_head(tmp_path, "deepseek v3", num_hidden_layers=1, **experts)
    target, expected = (model.target, model.reference), model.head.drafts
    check_padded_rounds(*target, expected, monkeypatch, (3,), 4, speculative_algorithm="NEXTN")
