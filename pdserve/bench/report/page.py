"""One HTML page that needs no other file."""

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from pdserve.bench.report.figures import draw_all
from pdserve.bench.report.series import Series
from pdserve.bench.results.table import RUN_COLUMNS, describe_slo, figure, run_row
from pdserve.common.system.files import write_bytes

CAPTIONS = {
    "attainment": "Attainment against rate. Failed and refused requests are misses.",
    "latency": "Latency against throughput, with the SLOs drawn in.",
    "spread": "The share of requests within each latency.",
    "stages": "Where TTFT went.",
}


def write_report(series: Sequence[Series], title: str, output: Path) -> list[Path]:
    """Write the page and its pictures, and return their paths."""
    page = output if output.suffix.lower() in (".html", ".htm") else output / "report.html"
    pictures = draw_all(series)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True).render(
        title=title,
        series=series,
        pictures=[(CAPTIONS[name], base64.b64encode(png).decode()) for name, png in pictures.items()],
        comparable=len({(each.workload, each.slo) for each in series}) == 1,
        columns=RUN_COLUMNS,
        run_row=run_row,
        describe_slo=describe_slo,
        figure=figure,
    )
    files = {page: html.encode(errors="replace")}
    files |= {page.with_name(f"{page.stem}-{name}.png"): png for name, png in pictures.items()}
    for path, data in files.items():
        write_bytes(path, data)
    return list(files)
