"""A model's shape and variant, read from its config.json. An architecture's file imports these names."""

from pdserve.models.spec.layers import (
    ExpertSpec,
    GroupedQuerySpec,
    IndexerSpec,
    LatentSpec,
    LayerSpec,
    RecurrentSpec,
    TensorNames,
)
from pdserve.models.spec.model import ModelSpec
from pdserve.models.spec.reading import (
    base_spec,
    patterned_windows,
    qwen_window,
    qwen_windows,
    read_rope,
    reading_config,
)

__all__ = [
    "ExpertSpec",
    "GroupedQuerySpec",
    "IndexerSpec",
    "LatentSpec",
    "LayerSpec",
    "ModelSpec",
    "RecurrentSpec",
    "TensorNames",
    "base_spec",
    "patterned_windows",
    "qwen_window",
    "qwen_windows",
    "read_rope",
    "reading_config",
]
