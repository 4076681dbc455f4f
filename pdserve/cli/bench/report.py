"""`pdserve bench report`: compare result files in pictures and on one page."""

from pathlib import Path
from typing import Annotated

import typer

from pdserve.cli.settings.options import JsonFile, save_json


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
    from pdserve.bench.report.series import collect, overview, print_overview
    from pdserve.bench.results.format import read_result

    series = collect([(path, read_result(path)) for path in results])
    written = write_report(series, title, output)
    save_json(json_file, overview(series))
    print_overview(series)
    print("Wrote", ", ".join(map(str, written)))
