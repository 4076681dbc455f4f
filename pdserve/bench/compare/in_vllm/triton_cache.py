"""Noticing that an engine compiled Triton kernels, which stalls its steps."""

from collections.abc import Mapping
from pathlib import Path


def cache_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")


def count_kernels(environment: Mapping[str, str]) -> int:
    return sum(1 for _ in cache_folder(environment).glob("*/*.cubin"))
