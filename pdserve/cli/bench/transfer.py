"""`pdserve bench transfer`: how fast a prompt's KV pages move, on one host or between two."""

from typing import Annotated, Literal

import typer

from pdserve.cli.settings.options import IbDevice, JsonFile, save_json
from pdserve.common.errors import UsageError
from pdserve.common.net.address import is_loopback, join_address, listen


def bench_transfer(
    shape: Annotated[
        str, typer.Option(help="The built-in model shape whose KV pages (bf16) are sent.")
    ] = "8b",
    tokens: Annotated[str, typer.Option(help="Prompt lengths, comma-separated.")] = "64,1024,4096",
    transport: Annotated[
        str,
        typer.Option(
            "--transport",
            "--disaggregation-transfer-backend",
            help="Some of local, mooncake, nixl and tcp, comma-separated. Default: all that both ends have.",
        ),
    ] = "",
    repeats: Annotated[int, typer.Option(min=1, help="Timed transfers for each row.")] = 9,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="The device of this side's KV pool.")
    ] = "auto",
    base_gpu_id: Annotated[int, typer.Option(min=0, help="The GPU of this side's KV pool.")] = 0,
    receiver_gpu_id: Annotated[
        int | None, typer.Option(min=0, help="The GPU of a receiver that is started here. Default: the same.")
    ] = None,
    ib_device: IbDevice = None,
    wait: Annotated[
        bool, typer.Option("--listen", help="Act as the receiver for one run from another host.")
    ] = False,
    host: Annotated[str, typer.Option(help="With --listen: the address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --listen: the port.")] = 30100,
    peer: Annotated[
        str | None, typer.Option(help="HOST:PORT of a receiver. Default: start one here.")
    ] = None,
    cluster_secret: Annotated[
        str | None, typer.Option(envvar="PDSERVE_CLUSTER_SECRET", help="Must be the same on both hosts.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time each KV transport against a plain copy, a plain socket and the bare library."""
    from pdserve.bench.micro.transfer.receiver import EndConfig, serve_one_run
    from pdserve.bench.micro.transfer.sender import measure
    from pdserve.common.system.console import new_table, plain_console

    config = EndConfig(device, ib_device, cluster_secret.encode() if cluster_secret else None, base_gpu_id)
    if receiver_gpu_id is not None and (wait or peer):
        raise UsageError("--receiver-gpu-id is for one host: between two, give each end --base-gpu-id")
    if wait:
        if peer or json_file:
            raise UsageError("--peer and --json belong to the sender: leave them out with --listen")
        if not cluster_secret and not is_loopback(host):
            raise UsageError(f"listening on {host} needs a secret: set PDSERVE_CLUSTER_SECRET on both hosts")
        with listen(host, port, "--port") as listener:
            address = join_address(host, listener.getsockname()[1])
            print(f"Waiting for `pdserve bench transfer --peer` on {address}", flush=True)
            return serve_one_run(listener, config, lambda reason: print(f"Dropped {reason}", flush=True))
    try:
        lengths = [int(length) for length in _items(tokens)]
    except ValueError:
        raise UsageError(f"--tokens takes whole numbers such as 1024,4096, not {tokens!r}") from None
    result = measure(shape, lengths, _items(transport), repeats, config, peer, receiver_gpu_id)
    save_json(json_file, result)

    table = new_table("way", "tokens", "MiB", "GB/s", "median ms", "min ms", "max ms")
    for row in sorted(result.rows, key=lambda row: row.tokens):
        figures = (f"{value:,.2f}" for value in (row.gb_s, row.median_ms, row.min_ms, row.max_ms))
        name = f"{row.name} (RDMA)" if row.rdma else row.name
        table.add_row(name, f"{row.tokens:,}", f"{row.bytes >> 20:,}", *figures)
    console = plain_console()
    ends = f"two processes on {result.sender}" if result.one_host else f"{result.sender} to {result.receiver}"
    console.print(f"The {shape} shape, {ends}, {repeats} transfers a row")
    console.print(table)
    for name, reason in result.skipped.items():
        console.print(f"Skipped {name}: {reason}")
    if result.failed:
        raise UsageError("; ".join(f"{name} failed: {reason}" for name, reason in result.failed.items()))


def _items(text: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))
