import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.speculation.heads import random_head
from tests.support.models import Reference, make_model

VOCABULARY = 12  # so small that even a random drafter is often right


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A target of six layers; a disturbed copy of it as the small model; and a random head."""
    root = tmp_path_factory.mktemp("speculation")
    target = make_model(root / "target", num_hidden_layers=6, vocab_size=VOCABULARY, eos_token_id=None)
    reference, generator = Reference(target), torch.Generator().manual_seed(0)
    small = shutil.copytree(target, root / "small")
    weights = load_file(root / "target" / "model.safetensors")
    disturbed = {
        name: w * (1 + 0.1 * torch.randn(w.shape, generator=generator)) for name, w in weights.items()
    }
    save_file(disturbed, small / "model.safetensors")
    head = random_head(reference.model, [0, 1, 3, 4, 5, 7, 8, 10, 11])
    paths = {"NGRAM": None, "STANDALONE": str(small), "EAGLE3": head.save(root / "head")}
    return SimpleNamespace(target=target, reference=reference, small=Reference(small), head=head, paths=paths)


@pytest.fixture(params=["NGRAM", "STANDALONE", "EAGLE3"])
def algorithm(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
