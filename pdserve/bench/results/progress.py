"""Progress on standard error, so that standard output has only the result."""

import contextlib
from collections.abc import Callable
from functools import partial

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pdserve.bench.results.format import Run
from pdserve.bench.results.table import describe_load, figure
from pdserve.bench.workload.shape import Schedule
from pdserve.common.system.console import plain_console


def progress_bar(threaded: bool = True) -> Progress:
    """A process that forks should have no thread to redraw the bar."""
    console = plain_console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # A slow refresh, since drawing takes time from the load generator.
    return Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=threaded,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )


def with_progress(
    run: Callable[[Schedule, Callable[[], None]], Run], announce: bool
) -> Callable[[Schedule], Run]:
    """`run` calls its second argument as each request ends. `announce` adds a line after each run."""

    def shown(schedule: Schedule) -> Run:
        with progress_bar() as bar:
            name = f"{figure(schedule.rate)} requests/s" if schedule.rate else "requests"
            result = run(schedule, partial(bar.advance, bar.add_task(name, total=schedule.requests)))
        if announce:
            summary = result.summary
            good, speed = round(summary.requests * summary.attainment), figure(summary.output_tokens_per_s)
            line = f"{describe_load(result)}: {good:,} of {summary.requests:,} good, {speed} output tok/s"
            with contextlib.suppress(OSError):  # a full disk under the log must not cost the run
                bar.console.print(line)
        return result

    return shown
