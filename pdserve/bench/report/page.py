"""One HTML page that needs no other file."""

import base64
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from pdserve.bench.report.figures import draw_all
from pdserve.bench.report.series import Series
from pdserve.bench.results import table
from pdserve.common.system.files import write_bytes

CAPTIONS = {
    "attainment": "Attainment against rate. Failed and refused requests are misses.",
    "concurrency": "Attainment against concurrency. Failed and refused requests are misses.",
    "latency": "Latency against throughput. Dotted lines are SLOs.",
    "spread": "The share of requests within each latency.",
    "stages": "Where TTFT went.",
}


def _encoded(png: bytes) -> str:
    return base64.b64encode(png).decode()


def write_report(series: Sequence[Series], title: str, output: Path) -> list[Path]:
    """Write the page and its pictures, and return their paths."""
    page = output if output.suffix.lower() in (".html", ".htm") else output / "report.html"
    pictures, narrow = draw_all(series), draw_all(series, narrow=True)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    html = jinja2.Template(template, autoescape=True).render(
        title=title,
        series=series,
        pictures=[(CAPTIONS[name], _encoded(png), _encoded(narrow[name])) for name, png in pictures.items()],
        comparable=len({(each.workload, each.slo) for each in series}) == 1,
        has_growth=any(run.growth for each in series for run in each.runs),
        growing=table.GROWING,
        columns=table.RUN_COLUMNS,
        run_row=table.run_row,
        describe_slo=table.describe_slo,
        describe_load=table.describe_load,
        describe_misses=table.describe_misses,
        describe_intervals=table.describe_intervals,
        commonest_errors=table.commonest_errors,
    )
    files = {page: html.encode(errors="replace")}
    files |= {page.with_name(f"{page.stem}-{name}.png"): png for name, png in pictures.items()}
    for path, data in files.items():
        write_bytes(path, data)
    return list(files)
