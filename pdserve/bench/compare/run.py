"""The order of a comparison: each side's suite, then each side's sweep."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pdserve.bench.compare.config import CompareConfig, SidesConfig
from pdserve.bench.compare.folder import write_shape
from pdserve.bench.compare.format import CompareResult
from pdserve.bench.compare.measure import HttpSweep, run_suite
from pdserve.bench.compare.power import PowerMeter
from pdserve.bench.compare.process import EngineProcess
from pdserve.bench.compare.sides import PdserveSide, Side, VllmSide, vllm_version
from pdserve.bench.micro.engine import BatchShape
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.models.loading.even_routing import dummy_embedding_scale
from pdserve.models.loading.files import describe_model
from pdserve.models.shapes import SHAPES


def find_sides(config: CompareConfig, own: SidesConfig, folder: Path) -> list[Side]:
    """pdserve, and vLLM if it is installed. A built-in shape is written to the folder for both."""
    python = own.vllm_python or sys.executable
    version = vllm_version(python)
    if own.vllm_python and not version:
        raise UsageError(f"{python} has no vLLM: run `{python} -m pip install vllm`")
    if (shape := config.model_path.lower()) in SHAPES and not Path(config.model_path).is_dir():
        write_shape(shape, folder / shape)
        config = replace(config, model_path=str(folder / shape), load_format="dummy")
    spec = describe_model(
        ModelConfig(config.model_path, skip_tokenizer_init=True, language_model_only=True)
    ).spec
    sides: list[Side] = [PdserveSide(config, own.pdserve_flags)]
    if version:
        sides.append(vllm := VllmSide(config, own.vllm_flags, python, version, dummy_embedding_scale(spec)))
        if own.vllm_flags:  # a mistake in them would otherwise show only after pdserve's whole suite
            command = vllm.suite_command([], folder / "unused")
            with EngineProcess(vllm.name, command, vllm.environment, folder / "vLLM-suite.log") as process:
                process.finish()
    return sides


def compare(
    result: CompareResult,
    sides: Sequence[Side],
    rows: Sequence[BatchShape],
    sweep: HttpSweep,
    meter: PowerMeter,
    folder: Path,
    save: Callable[[], None],
) -> None:
    """Fills in `result`, and saves after each part, so that a failure keeps what came before it."""
    for side in sides:
        print(f"Running the suite on {side.name}", file=sys.stderr)
        result.sides[side.name] = run_suite(side, rows, meter, folder)
        save()
    for side in sides if sweep.is_wanted else ():
        print(f"Running the sweep on {side.name}", file=sys.stderr)
        result.sides[side.name].sweep = sweep.run(side, meter, folder)
        save()
