"""`pdserve bench compare`"""

import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from pdserve.bench.compare.config import CompareConfig, SidesConfig, split_flags
from pdserve.bench.workload.config import GoalConfig, LoadConfig, SweepConfig, WorkloadConfig
from pdserve.cli.settings.options import JsonFile, with_settings
from pdserve.cli.settings.sources import all_options
from pdserve.common.errors import UsageError

NO_VLLM = "vLLM is not installed here, so only pdserve runs. Name a Python that has it with --vllm-python."


def _make_folder(path: Path | None) -> Path:
    try:
        if path:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        return (path or Path(tempfile.mkdtemp(prefix="pdserve-compare-"))).absolute()
    except OSError as error:
        raise UsageError(f"cannot write in {path} ({error.strerror}): give another --output-dir") from None


def _check_server_flags(context: typer.Context, text: str) -> None:
    """The server starts only after both suites, which is late to learn of a mistake."""
    known = all_options(context)["up",]
    for name in (word.partition("=")[0] for word in split_flags("--pdserve-flags", text)):
        if name.startswith("--") and name.removeprefix("--") not in known:
            raise UsageError(f"`pdserve up` does not take {name}: leave out that flag, or the sweep")


@with_settings
def bench_compare(
    context: typer.Context,
    both: CompareConfig,
    each: SidesConfig,
    traffic: WorkloadConfig,
    load: LoadConfig,
    limits: GoalConfig,
    search: SweepConfig,
    row: Annotated[
        list[str] | None,
        typer.Option(help="Run REQUESTSxINPUT/OUTPUT, such as 256x1024/256, not the suite. Repeatable."),
    ] = None,
    processes: Annotated[int, typer.Option(min=1, max=64, help="Processes that send a sweep's load.")] = 2,
    output_dir: Annotated[
        Path | None, typer.Option(help="For each side's logs and results. Default: a new temporary folder.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Run the standard suite, and a sweep over HTTP, on pdserve and then on vLLM, and print the ratios."""
    from pdserve.bench.compare.format import CompareResult
    from pdserve.bench.compare.measure import HttpSweep
    from pdserve.bench.compare.power import PowerMeter
    from pdserve.bench.compare.run import compare, find_sides
    from pdserve.bench.compare.table import print_comparison
    from pdserve.bench.micro.engine import SUITE, BatchShape
    from pdserve.bench.results.saving import ResultFile
    from pdserve.bench.results.sweep import slo_of
    from pdserve.bench.workload.source import Workload

    rows = list(dict.fromkeys(map(BatchShape.parse, row))) if row else list(SUITE)
    sweep = HttpSweep(Workload(traffic, load), slo_of(limits), search, processes)
    if sweep.is_wanted and not limits.limits_ms:
        raise UsageError("a sweep needs an SLO: add --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
    if not sweep.is_wanted and (limits.limits_ms or (traffic, load) != (WorkloadConfig(), LoadConfig())):
        raise UsageError(
            "workloads and SLOs are for a sweep: add --sweep-rates or --sweep, or leave them out"
        )
    if sweep.is_wanted:
        _check_server_flags(context, each.pdserve_flags)
    meter = PowerMeter()
    if not row and not meter.machine.card:
        raise UsageError(
            "nvidia-smi shows no GPU, and the suite takes hours on a CPU: choose small rows, such as "
            "--shape 0.6b --row 4x128/16"
        )
    folder = _make_folder(output_dir)
    sides = find_sides(both, each, folder)
    started_at = datetime.now().astimezone().isoformat(timespec="seconds")
    result = CompareResult(started_at=started_at, model=both.model_path, machine=meter.machine)
    if len(sides) == 1:
        print(NO_VLLM, file=sys.stderr)
        result.problems.append("No ratios: vLLM is not installed.")
    print(f"Logs and each side's results go to {folder}", file=sys.stderr)
    with meter, ResultFile(json_file) as file:
        try:
            compare(result, sides, rows, sweep, meter, folder, lambda: file.checkpoint(result))
        except (UsageError, KeyboardInterrupt) as error:
            result.problems.append(f"Unfinished: {str(error) or 'it was interrupted'}")
            raise
        finally:
            if result.sides:
                result.add_ratios()
                print_comparison(result)
                file.save(result)
