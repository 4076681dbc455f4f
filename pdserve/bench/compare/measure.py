"""One side's measurements: the offline suite, and a sweep over HTTP."""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pdserve.bench.compare.format import (
    NumberFormats,
    PowerUse,
    SideResult,
    SuiteRow,
    SweepOutcome,
    SweepPoint,
)
from pdserve.bench.compare.in_vllm.triton_cache import count_kernels
from pdserve.bench.compare.power import PowerMeter
from pdserve.bench.compare.process import EngineProcess
from pdserve.bench.compare.sides import Side
from pdserve.bench.load.client import Server
from pdserve.bench.load.config import ServerConfig
from pdserve.bench.load.generator import generate_load, prepare
from pdserve.bench.micro.engine import BatchShape
from pdserve.bench.results.format import Run, Slo
from pdserve.bench.results.progress import with_progress
from pdserve.bench.results.sweep import Experiment, passes
from pdserve.bench.workload.config import SweepConfig
from pdserve.bench.workload.shape import Schedule
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError
from pdserve.common.net.address import listen
from pdserve.common.system.files import write_json

WARM_UP_REQUESTS = 8


def run_suite(side: Side, rows: Sequence[BatchShape], meter: PowerMeter, folder: Path) -> SideResult:
    def summarise(row: BatchShape, measured: dict[str, Any]) -> SuiteRow:
        seconds, end = measured["seconds"], measured["ended_at"]
        spread = measured.get("experts_touched"), measured.get("distinct_tokens")
        rate, power = row.counted_tokens / seconds, meter.between(end - seconds, end)
        return SuiteRow(
            str(row), row.unit, rate, seconds, power, *spread, measured.get("compiled_kernels", 0)
        )

    file, log = folder / f"{side.name}-suite.json", folder / f"{side.name}-suite.log"
    file.unlink(missing_ok=True)  # an earlier run's figures must not pass for this one's
    command = side.suite_command(rows, file)
    with EngineProcess(side.name, command, side.environment, log) as process:
        process.finish()
    document = json.loads(file.read_text()) if file.exists() else {"rows": []}
    ran = [BatchShape(each["requests"], each["input"], each["output"]) for each in document["rows"]]
    if ran != list(rows):
        raise UsageError(f"{side.name} did not run the rows that it was given: see {log}")
    setup = document["setup"]
    return SideResult(
        version=side.version,
        torch=setup["torch"],
        device=document["device"],
        precision=NumberFormats(setup["dtype"], setup["KV dtype"], setup["quantization"]),
        flags=side.flags,
        start_up_seconds=document["start_up_seconds"],
        rows=[summarise(*pair) for pair in zip(rows, document["rows"], strict=True)],
        ranks=setup["ranks"],
    )


class HttpSweep:
    """Each side gets the same lengths at the same times."""

    def __init__(self, workload: Workload, slo: Slo, search: SweepConfig, processes: int) -> None:
        self._workload, self._slo, self._search, self._processes = workload, slo, search, processes
        self.is_wanted = Experiment(workload, slo, search).is_sweep  # it also checks the flags

    def run(self, side: Side, meter: PowerMeter, folder: Path) -> SweepOutcome:
        """It also leaves a result of `bench serve` in the folder."""
        power: dict[float, PowerUse | None] = {}
        compiled: Counter[float] = Counter()
        was_interrupted = False

        def load(schedule: Schedule, tick: Callable[[], None]) -> Run:
            nonlocal was_interrupted
            kernels, began = count_kernels(side.environment), time.time()
            try:
                run = generate_load(server, schedule, self._slo, tick)
            except KeyboardInterrupt:
                was_interrupted = True
                raise
            process.check_alive()  # a crash must not read as a missed SLO
            power[run.load] = meter.between(began, time.time())
            compiled[run.load] += count_kernels(side.environment) - kernels
            return run

        with listen("127.0.0.1", 0, "--port") as probe:
            port = probe.getsockname()[1]
        file = folder / f"{side.name}-sweep.json"
        target = ServerConfig(
            f"http://127.0.0.1:{port}", warmup_requests=WARM_UP_REQUESTS, processes=self._processes
        )
        command = side.serve_command(port)
        with EngineProcess(side.name, command, side.environment, file.with_suffix(".log")) as process:
            process.wait_until_healthy(target.url)
            prepare(server := Server(target, self._workload.tokenizer, ()))
            result = Experiment(self._workload, self._slo, self._search).perform(
                with_progress(load, announce=True),
                label=f"{side.name} {side.version}",
                simulated=False,
                settings={"model": server.model, "endpoint": target.endpoint, "layout": server.layout},
            )
        write_json(file, result)
        if was_interrupted:
            raise KeyboardInterrupt
        sweep = result.sweep
        assert sweep
        points = [
            SweepPoint(run.load, passes(run, self._slo), run.summary, power.get(run.load), compiled[run.load])
            for run in sweep.runs
        ]
        unit = "concurrency" if result.concurrency else "requests/s"
        return SweepOutcome(unit, self._slo, sweep.max_load, sweep.bracketed, points, result.warnings)
