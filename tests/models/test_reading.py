"""A checkpoint is read ahead by a rank's rows only, leaves nothing mapped, and reports progress."""

import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pdserve.common.errors import UsageError
from pdserve.models.loading import read_ahead
from pdserve.models.loading.sources import Checkpoint, TensorSlice

SHAPE = (512, 256)


def name(layer):
    return f"model.layers.{layer}.mlp.up_proj.weight"


@pytest.fixture
def layers(tmp_path):
    """One file for each."""
    tensors = {layer: torch.randn(SHAPE) for layer in (0, 2, 10)}
    for layer, tensor in tensors.items():
        save_file({name(layer): tensor}, tmp_path / f"model-{layer}.safetensors")
    return tensors


def test_the_same_rows_of_the_next_layer_are_read_ahead(tmp_path, layers, monkeypatch):
    asked = []
    monkeypatch.setattr(read_ahead.ReadAhead, "fetch", lambda _, path, span: asked.append((path, span)))
    part = Checkpoint(tmp_path).read(name(0), SHAPE, TensorSlice(range(128, 384)))
    assert torch.equal(part, layers[0][128:384])
    fetched = [path.read_bytes()[span.start : span.stop] for path, span in asked]
    assert fetched == [layers[layer][128:384].numpy().tobytes() for layer in (0, 2)]


def test_a_span_is_read_once_in_pieces(tmp_path, monkeypatch):
    pieces, size = [], read_ahead.PIECE_BYTES
    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", lambda *call: pieces.append(call[-2:]))
    ahead = read_ahead.ReadAhead()
    for span in (range(5, 2 * size + 12), range(5, 2 * size + 12), range(100)):
        ahead.fetch(tmp_path, span)
    assert pieces == [(5, size), (size + 5, size), (2 * size + 5, 7)]


def test_only_the_tensor_in_use_is_mapped(tmp_path, layers):
    def mapped():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    checkpoint = Checkpoint(tmp_path)
    for layer, expected in layers.items():
        tensor = checkpoint.read(name(layer), SHAPE, TensorSlice())
        assert torch.equal(tensor, expected) and mapped() == 1
        del tensor
        assert mapped() == 0


def test_a_file_that_shrinks_while_loading_is_named(tmp_path, layers):
    checkpoint = Checkpoint(tmp_path)
    (tmp_path / "model-2.safetensors").write_bytes(b"short")
    with pytest.raises(UsageError, match=r"cannot read the weights in .*model-2"):
        checkpoint.read(name(2), SHAPE, TensorSlice())


def test_progress_is_logged_every_ten_seconds(caplog):
    progress = read_ahead.LoadProgress(61, iter([0, 4, 10, 12]).__next__)
    with caplog.at_level(logging.INFO, read_ahead.log.name):
        for layer in (0, 16, 20):
            progress.add(layer, 10 << 30)
    assert caplog.messages == ["loading [#####...............] layer 17 of 61: 20.00 GiB at 2.00 GiB/s"]
