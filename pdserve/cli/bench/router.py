"""`pdserve bench router`"""

import os
import sys
from typing import Annotated

import typer

from pdserve.cli.settings.options import JsonFile, save_json
from pdserve.common.errors import UsageError


def bench_router(
    clients: Annotated[int, typer.Option(min=1, max=20000, help="Number of concurrent streams.")] = 512,
    interval_ms: Annotated[float, typer.Option(min=1, help="ITL of the mock workers.")] = 10,
    seconds: Annotated[float, typer.Option(min=0.1, help="The length of each measurement.")] = 5,
    rounds: Annotated[int, typer.Option(min=1, help="Measurements of each router, alternating.")] = 3,
    router_processes: Annotated[int, typer.Option(min=1, max=64, help="Processes of pdserve's router.")] = 1,
    tokenizer: Annotated[
        str, typer.Option(help="The model whose tokenizer is used: a hub name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    sglang_python: Annotated[
        str | None, typer.Option(help="A Python that has sglang-router. Default: this one, if it has.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Measure the tokens that a router streams per second of its CPU time, beside sglang-router."""
    from pdserve.bench.micro.router import measure as router
    from pdserve.common.net.address import raise_file_limit
    from pdserve.common.system.console import new_table, plain_console

    python = sglang_python or sys.executable
    has_peer = router.sglang_version(python) is not None
    if sglang_python and not has_peer:
        raise UsageError(f"{python} has no sglang-router: run `{python} -m pip install sglang-router==0.3.2`")
    raise_file_limit()
    script = router.make_script(tokenizer, interval_ms / 1000)
    measured = []
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        measured.append(router.measure_pdserve(script, clients, seconds, router_processes))
        if has_peer:
            measured.append(router.measure_sglang(script, clients, seconds, python))
    cores = len(os.sched_getaffinity(0))
    result = router.RouterResult(clients=clients, interval_ms=interval_ms, cores=cores, rounds=measured)
    save_json(json_file, result)

    offered = clients * 1000 / interval_ms
    table = new_table("router", "tok/CPU s", "range", "tok/s", "in kernel", "events/read")
    for name in dict.fromkeys(each.router for each in measured):
        own = sorted((each for each in measured if each.router == name), key=lambda m: m.tokens_per_cpu_s)
        middle = own[(len(own) - 1) // 2]
        table.add_row(
            name,
            f"{middle.tokens_per_cpu_s:,.0f}",
            f"{own[0].tokens_per_cpu_s:,.0f}-{own[-1].tokens_per_cpu_s:,.0f}",
            f"{middle.tokens_per_s:,.0f}",
            f"{middle.system_cpu_s / (middle.system_cpu_s + middle.user_cpu_s):.0%}",
            f"{middle.events_per_read:.2f}",
        )
    plain_console().print(table)
    print(f"Measured on {cores} cores, the median round: {clients} streams, {offered:,.0f} tokens/s offered.")
    if any(each.tokens_per_s < 0.95 * offered for each in measured):
        print("Not every token was delivered in time: the router, its workers or its clients lacked CPU.")
    if has_peer:
        print(
            "pdserve detokenises and writes each event; sglang-router forwards events that its workers wrote."
        )
    else:
        print("To compare with sglang-router, name a Python that has it with --sglang-python.")
