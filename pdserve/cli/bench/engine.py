"""`pdserve bench engine`"""

import atexit
import time
from dataclasses import replace
from typing import Annotated, Literal

import typer

from pdserve.cli.bench.single_rank import bench_single_rank
from pdserve.cli.settings.options import JsonFile, save_json, with_settings
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError


@with_settings
def bench_engine(
    model: ModelConfig,
    settings: EngineConfig,
    speculation: SpeculationConfig,
    shape: Annotated[
        Literal[
            "8b",
            "0.6b",
            "9b-hybrid",
            "30b-a3b",
            "30b-a3b-fp8",
            "16b-mla",
            "20b-window",
            "120b-window",
            "671b",
        ]
        | None,
        typer.Option(help="The built-in shape to run. Default: --model-path, or else 8b."),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(help="Run REQUESTSxINPUT/OUTPUT, such as 256x1024/256, not the suite. Repeatable."),
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, typer.Option(min=0.001, max=1, help="Used if --temperature is above 0.")] = 1.0,
    adapters: Annotated[
        int,
        typer.Option(min=0, help="Spread the requests over this many random LoRA adapters."),
    ] = 0,
    adapter_rank: Annotated[int, typer.Option(min=1, max=512, help="Their rank.")] = 16,
    single_rank: Annotated[
        bool,
        typer.Option(
            "--single-rank",
            help="Run one rank of the layout that the sizes give, with local copies in place of collectives.",
        ),
    ] = False,
    json_file: JsonFile = None,
) -> None:
    """Run the standard suite of offline batches on one engine."""
    from pdserve.bench.micro.engine import FORMAT_VERSION, SUITE, BatchShape, EngineBench
    from pdserve.bench.micro.vllm_figures import MAX_RUNNING, find_peer
    from pdserve.common.system.console import new_table, plain_console

    rows = [BatchShape.parse(text) for text in row] if row else list(SUITE)
    if adapters:
        model = replace(model, lora_paths=",".join(f"{n}=dummy:{adapter_rank}:{n}" for n in range(adapters)))

    sampling = {"temperature": temperature, "top_p": top_p}
    if single_rank:
        named = replace(model, model_path=shape or model.model_path or "8b")
        return bench_single_rank(named, settings, speculation, rows if row else [], sampling, json_file)
    if settings.topology.attn_dp > 1:
        raise UsageError(
            "attention sets get their requests from a router: add --single-rank, or use `pdserve bench serve`"
        )

    import torch

    from pdserve.engine.engine import EngineSettings
    from pdserve.engine.plan import choose_device
    from pdserve.worker.executor.executor import Executor

    device = choose_device(settings)
    if device.type == "cpu" and not row and settings.device != "cpu":
        raise UsageError(
            "there is no GPU, and the suite takes hours on a CPU: choose small rows, such as --shape 0.6b "
            "--row 4x128/16, or insist with --device cpu"
        )
    name = shape or model.model_path or "8b"
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    progress = plain_console(stderr=True)
    started = time.monotonic()
    with progress.status(f"Starting {name} on {card}"):
        executor = Executor(EngineSettings(replace(model, model_path=name), settings, speculation))
    atexit.register(executor.close)
    engine = executor.engine
    start_up = time.monotonic() - started
    if engine.card.embedding and not row:
        rows = [each for each in rows if each.output == 1]
    is_standard = (
        settings.topology.ranks == 1
        and settings.max_running_requests == MAX_RUNNING
        and not (
            temperature or speculation.speculative_algorithm or model.serves_adapters or engine.card.embedding
        )
    )
    peer_name, figures = (is_standard and find_peer(name, card, engine.fingerprint)) or (None, ())
    bench = EngineBench(engine, name, dict(zip(SUITE, figures, strict=False)))
    for each in rows:
        bench.check(each)
    results = []
    for each in rows:
        with progress.status(f"Running {each}"):
            results.append(bench.run(each, temperature, top_p))

    compared = any(result.peer_tok_s for result in results)
    print(f"{name}, measured on {card}")
    experts = ["experts touched"] if results[0].experts_touched else []
    table = new_table("requests x in / out", "unit", "pdserve", *experts, *(("vLLM",) if compared else ()))
    for each, result in zip(rows, results, strict=True):
        peer = result.peer_tok_s
        beside = [f"{peer:,}"] if peer else []
        touched = [f"{result.experts_touched:.1f}"] if experts else []
        table.add_row(str(each), each.unit, f"{result.headline:,.0f}", *touched, *beside)
    plain_console().print(table)
    pool_gib = sum(pool.nbytes for pool in engine.runner.pools) / 2**30
    print(f"The engine started in {start_up:.1f} s, with a KV pool of {pool_gib:.1f} GiB.")
    if length := engine.scheduler.counters.accept_length:
        print(f"A round of drafts gave {length:.2f} tokens on average. Random prompts say little about that.")
    if compared:
        print(f"vLLM's figures are from another run: {peer_name}. For ratios, run `pdserve bench compare`.")
    elif device.type == "cuda":
        print("There is no recorded run of vLLM with this card, shape, precision, settings and rows.")
    sampling = {"temperature": temperature, "top_p": top_p, "adapters": len(model.adapters)}
    document = {
        "format": "pdserve.bench.engine",
        "version": FORMAT_VERSION,
        "device": card,
        "setup": {
            **engine.fingerprint,
            **sampling,
            "ranks": settings.topology.ranks,
            "torch": str(torch.__version__),
        },
        "peer": peer_name if compared else None,
        "rows": results,
        "start_up_seconds": start_up,
        "kv_pool_gib": pool_gib,
    }
    save_json(json_file, document)
