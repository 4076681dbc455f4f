"""`pdserve bench report`: compare result files in pictures and on one page."""

from pathlib import Path
from typing import Annotated

import typer

from pdserve.cli.settings.options import JsonFile, save_json
from pdserve.common.system.console import new_table, plain_console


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
    from pdserve.bench.results.table import RUN_COLUMNS, run_row

    series = collect([(path, read_result(path)) for path in results])
    written = write_report(series, title, output)
    save_json(json_file, {"series": [each.overview() for each in series], "version": RESULT_VERSION})
    console, table = plain_console(), new_table("run", *RUN_COLUMNS)
    for number, each in enumerate(series, 1):
        console.print(f"{number}: {each.name}", soft_wrap=True)
        table.add_row(str(number), *run_row(each.headline))
    console.print("", table)
    print("Wrote", ", ".join(map(str, written)))
