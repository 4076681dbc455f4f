"""How each engine is started, from the same settings."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pdserve import __version__
from pdserve.bench.compare.config import CompareConfig, split_flags
from pdserve.bench.compare.in_vllm.triton_cache import cache_folder
from pdserve.bench.micro.engine import BatchShape
from pdserve.common.errors import UsageError
from pdserve.common.system.children import describe_exit

IN_VLLM = Path(__file__).with_name("in_vllm")


class Side(Protocol):
    name: str
    version: str
    flags: list[str]
    environment: dict[str, str]

    def suite_command(self, rows: Sequence[BatchShape], file: Path) -> list[str]: ...

    def serve_command(self, port: int) -> list[str]: ...


def _flags(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _shared_flags(config: CompareConfig) -> list[str]:
    """Those that the engines spell alike."""
    names = ("load_format", "dtype", "quantization", "kv_cache_dtype")
    return [
        *_flags({name.replace("_", "-"): getattr(config, name) for name in names}),
        "--language-model-only",
        "--mamba-ssm-cache-dtype=float32",  # vLLM's recurrent state would otherwise have 16 bits
    ]


def _environment() -> dict[str, str]:
    """No PDSERVE_* variable may change one side unseen. CUDA is to number cards as nvidia-smi does."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PDSERVE_")}
    return kept | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


class PdserveSide:
    name, version = "pdserve", __version__

    def __init__(self, config: CompareConfig, more_flags: str) -> None:
        self._model = config.model_path
        sizes: dict[str, object] = {
            "context-length": config.context_length,
            "max-running-requests": config.max_running_requests,
            "chunked-prefill-size": config.chunked_prefill_size,
        }
        self.flags = [*_shared_flags(config), *_flags(sizes), *split_flags("--pdserve-flags", more_flags)]
        self.environment = _environment()

    def suite_command(self, rows: Sequence[BatchShape], file: Path) -> list[str]:
        work = [f"--model-path={self._model}", *(f"--row={row}" for row in rows), f"--json={file}"]
        work.append("--skip-tokenizer-init")  # the suite sends token ids
        return [sys.executable, "-m", "pdserve", "bench", "engine", *work, *self.flags]

    def serve_command(self, port: int) -> list[str]:
        place = ["--colocated=1", "--host=127.0.0.1", f"--port={port}"]
        return [sys.executable, "-m", "pdserve", "up", self._model, *place, *self.flags]


def vllm_version(python: str) -> str | None:
    """None if that Python has no vLLM."""
    script = "import importlib.util as u; print(u.find_spec('vllm') and __import__('vllm').__version__ or '')"
    try:
        done = subprocess.run([python, "-c", script], capture_output=True, text=True)
    except OSError as error:
        raise UsageError(f"--vllm-python cannot be run ({error}): name one such as VENV/bin/python") from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it {describe_exit(done.returncode)}"
        raise UsageError(f"{python} cannot import vLLM ({cause}): repair it, or give another --vllm-python")
    return done.stdout.strip().rpartition("\n")[2] or None  # vLLM may log before it


class VllmSide:
    name = "vLLM"

    def __init__(
        self, config: CompareConfig, more_flags: str, python: str, version: str, embedding_scale: float
    ) -> None:
        self._model, self._python, self.version = config.model_path, python, version
        own: dict[str, object] = {
            "max-model-len": config.context_length,
            "max-num-seqs": config.max_running_requests,
            "max-num-batched-tokens": config.chunked_prefill_size,
            "worker-extension-cls": "like_weights.WorkerExtension" if config.load_format == "dummy" else None,
        }
        self.flags = [*_shared_flags(config), *_flags(own), *split_flags("--vllm-flags", more_flags)]
        self.environment = _environment() | {
            "TRITON_CACHE_DIR": str(cache_folder(os.environ)),  # torch.compile would otherwise move it
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "DUMMY_EMBEDDING_SCALE": str(embedding_scale),
        }
        tools = Path(shutil.which(python) or python).parent  # its compiler runs ninja from there
        for name, folder in ("PYTHONPATH", IN_VLLM), ("PATH", tools):
            self.environment[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    def suite_command(self, rows: Sequence[BatchShape], file: Path) -> list[str]:
        work = [str(file), json.dumps(rows), f"--model={self._model}", "--skip-tokenizer-init"]
        return [self._python, "-m", "offline_suite", *work, *self.flags]

    def serve_command(self, port: int) -> list[str]:
        place = ["--host=127.0.0.1", f"--port={port}"]
        return [self._python, "-m", "vllm.entrypoints.cli.main", "serve", self._model, *place, *self.flags]
