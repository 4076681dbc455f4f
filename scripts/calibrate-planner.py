"""Keeps the planner's estimates true to the kernels. Run both steps after a kernel's speed has changed.

    python scripts/calibrate-planner.py measure [CASE...] > steps.log    # on an H100; about 10 s a case
    python scripts/calibrate-planner.py fit [steps.log]                  # anywhere

`measure` times some steps of each built-in shape. `fit` replaces those cases' times in
pdserve/sim/estimate/h100.json, fits the efficiencies there to all cases but two and to the steps of the
profile h100-8b, and prints the errors.
"""

import sys
import time
from datetime import date
from functools import partial
from pathlib import Path
from statistics import median

import msgspec

from pdserve.bench.forks import Forks
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.errors import UsageError
from pdserve.engine.engine import Engine, EngineSettings
from pdserve.sim.config import Parallel
from pdserve.sim.estimate import calibration
from pdserve.sim.estimate.efficiency import DATA, Calibration, MeasuredShape, load_calibration
from pdserve.sim.profile import TimedStep, load_profile

FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}
CASES = {
    "8b": ("8b", {}, Parallel()),
    "30b-a3b": ("30b-a3b", {}, Parallel()),
    "30b-a3b-fp8": ("30b-a3b-fp8", {}, Parallel()),
    "16b-mla": ("16b-mla", {}, Parallel()),
    "9b-hybrid": ("9b-hybrid", {}, Parallel()),
    "20b-window": ("20b-window", {}, Parallel()),
    "0.6b": ("0.6b", {}, Parallel()),
    "8b-fp8": ("8b", FP8, Parallel()),
    "120b-window": ("120b-window", {}, Parallel()),
    "671b": ("671b", {}, Parallel(32, 32, 32)),
    "8b-vl": ("8b-vl", {}, Parallel()),
}
DECODES = ((1, 1024), (8, 2048), (32, 1024), (16, 16000), (64, 4096), (128, 512), (256, 1024))
CHUNKS = ((256, 0), (1024, 0), (2048, 0), (8192, 0), (512, 8192), (4096, 8192))


def error_table(fitted: Calibration) -> str:
    """In Markdown, for docs/planning.md."""
    lines = [
        "| shape | steps | median error | within 20% | worst | the worst step |",
        "| --- | ---: | ---: | ---: | ---: | --- |",
    ]
    for each in fitted.measurements:
        found = calibration.errors(each, calibration.work_of(each), fitted.efficiency)
        worst, step = max(zip(found, each.steps, strict=True), key=lambda entry: abs(entry[0]))
        parts = [f"{step.decodes} decodes of {step.context // step.decodes:,}"] if step.decodes else []
        parts += [f"a chunk of {length:,} after {position:,}" for length, position in step.chunks]
        notes = [each.parallel.name and f"one rank of {each.parallel.name}"]
        notes += ["**not in the fit**"] * (each.case in fitted.held_out)
        name = ", ".join([f"`{each.case}`", *filter(None, notes)])
        near = sum(abs(error) <= 0.2 for error in found)
        lines.append(
            f"| {name} | {len(found)} | {median(map(abs, found)):.0%} | {near} | {worst:+.0%} | "
            f"{' and '.join(parts)}: {step.ms:.3g} ms |"
        )
    return "\n".join(lines)


def measure_case(name: str) -> msgspec.Struct:
    shape, precision, parallel = CASES[name]
    config = EngineConfig(device="cuda", **vars(parallel), single_rank=parallel.gpus > 1)
    return time_case(name, Engine(EngineSettings(ModelConfig(shape, **precision), config)))


def time_case(name: str, engine: Engine) -> msgspec.Struct:
    import torch

    from pdserve.sim.profiling.measure import Profiler

    shape, precision, parallel = CASES[name]
    profiler = Profiler(engine)
    steps = [TimedStep(rows, rows * min(keys, profiler.max_context(rows)), []) for rows, keys in DECODES]
    steps += [TimedStep(0, 0, [chunk]) for chunk in CHUNKS] + [TimedStep(64, 64 * 1024, [(448, 0)])]
    return MeasuredShape(
        case=name,
        shape=shape,
        fp8=bool(precision),
        parallel=parallel,
        device=torch.cuda.get_device_name(),
        date=date.today().isoformat(),
        steps=profiler.time_steps(steps),
    )


def measure(names: list[str]) -> None:
    """Each case gets a forked process, which gives all of its GPU memory back."""
    import pdserve.kernels.cuda.backend
    import pdserve.sim.profiling.measure  # noqa: F401  (imported once, for all cases)

    forks = Forks[str, MeasuredShape](MeasuredShape)
    for name in names or CASES:
        began = time.monotonic()
        forks.start(name, partial(measure_case, name))
        try:
            _, measured = forks.next(began + 3600)
            print(msgspec.json.encode(measured).decode(), flush=True)
        except UsageError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)


def fit(logs: list[str]) -> None:
    cases = {each.case: each for each in load_calibration().measurements}
    for line in (line for log in logs for line in Path(log).read_text().splitlines()):
        if line.startswith('{"case"'):
            measured = msgspec.json.decode(line, type=MeasuredShape)
            cases[measured.case] = measured
    profile = load_profile("h100-8b")
    profiled = MeasuredShape("h100-8b", "8b", False, Parallel(), profile.device, "", profile.samples)
    fitted = calibration.fit([profiled, *(cases[name] for name in CASES if name in cases)])
    DATA.write_bytes(msgspec.json.encode(fitted) + b"\n")
    print(error_table(fitted))


if __name__ == "__main__":
    if sys.argv[1:2] not in (["measure"], ["fit"]):
        sys.exit(__doc__)
    {"measure": measure, "fit": fit}[sys.argv[1]](sys.argv[2:])
