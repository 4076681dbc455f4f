"""`pdserve bench report`: compare result files in pictures and on one page."""

import re
from pathlib import Path
from typing import Annotated

import typer

from pdserve.cli.settings.options import JsonFile, save_json
from pdserve.common.errors import UsageError
from pdserve.common.system.console import new_table, plain_console
from pdserve.common.system.files import is_stream


def _check_not_a_measurement(path: Path | None) -> None:
    """`--json mine.json theirs.json` reads like two inputs, but would overwrite the first."""
    from pdserve.bench.workload.files import read_text

    if path and not is_stream(path) and path.exists():
        text = read_text(str(path))
        if re.search(r'"version"\s*:', text) and not re.search(r'"series"\s*:', text):
            raise UsageError(
                f"--json would overwrite the result {path}: leave out --json to compare it, "
                "or give --json a new file for the report's own figures"
            )


def bench_report(
    results: Annotated[
        list[str], typer.Argument(metavar="FILE", help="Files written by `bench serve` or `simulate`.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "--out", "-o", help="The page, or a folder for it. PNGs go beside it.")
    ] = Path("report.html"),
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Serving benchmark",
    json_file: JsonFile = None,
) -> None:
    """Compare runs on one self-contained HTML page, and in PNGs."""
    from pdserve.bench.report.page import write_report
    from pdserve.bench.report.series import collect
    from pdserve.bench.results.format import RESULT_VERSION, read_result
    from pdserve.bench.results.table import GROWING, RUN_COLUMNS, run_row

    _check_not_a_measurement(json_file)
    series = collect([(path, read_result(path)) for path in results])
    written = write_report(series, title, output)
    save_json(json_file, {"series": [each.overview() for each in series], "version": RESULT_VERSION})
    console, table = plain_console(), new_table("run", *RUN_COLUMNS)
    for number, each in enumerate(series, 1):
        console.print(f"{number}: {each.name}. {each.verdict}".rstrip(), soft_wrap=True)
        table.add_row(str(number), *run_row(each.headline, each.slo))
    console.print("", table)
    if any(each.headline.growth for each in series):
        print(GROWING)
    print("Wrote", ", ".join(map(str, written)))
