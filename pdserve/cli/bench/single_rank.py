"""`pdserve bench engine --single-rank`"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdserve.cli.settings.options import flag, save_json
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError

if TYPE_CHECKING:
    from pdserve.bench.micro.engine import BatchShape

LAYOUT = ("tp_size", "attn_dp_size", "ep_size", "ep_num_redundant_experts", "moe_a2a_backend")


def _layouts(
    name: str, settings: EngineConfig, rows: "list[BatchShape]"
) -> "list[tuple[EngineConfig, list[BatchShape]]]":
    from pdserve.bench.micro.engine import DEEPSEEK_RANKS

    if settings.tp_size > 1 and rows:
        return [(settings, rows)]
    if settings.tp_size > 1 or name != "671b":
        raise UsageError(
            "--single-rank needs a layout and rows, as in --tp-size 8 --attn-dp-size 8 --ep-size 8 --row "
            "64x1024/64. Only --shape 671b has a default, when no size is given"
        )
    layouts = []
    for changes, usual in DEEPSEEK_RANKS:
        unset: dict[str, Any] = {
            key: value
            for key, value in changes.items()
            if getattr(settings, key) == getattr(EngineConfig, key)
        }
        if own := [row for row in rows or [usual] if (row.output > 1) == (usual.output > 1)]:
            layouts.append((replace(settings, **unset), own))
    return layouts


def _measure(
    model: ModelConfig,
    config: EngineConfig,
    speculation: SpeculationConfig,
    rows: "list[BatchShape]",
    sampling: dict[str, float],
) -> dict[str, Any]:
    """Prints one layout's results, and returns them as `bench engine` stores them."""
    import torch

    from pdserve.bench.micro.engine import EngineBench
    from pdserve.engine.engine import Engine, EngineSettings

    started = time.monotonic()
    engine = Engine(EngineSettings(model, config, speculation))
    start_up, device = time.monotonic() - started, engine.device
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    bench, results = EngineBench(engine, model.model_path, {}, receives_kv=True), []
    layout = {key: getattr(config, key) for key in LAYOUT} | {"attn_dp_size": config.topology.attn_dp}
    flags = " ".join(f"{flag(key)} {value}" for key, value in layout.items() if value != "none")
    print(f"\n{model.model_path}, one rank of {flags}, measured on {card}")
    for row in rows:
        bench.check(row)
    for row in rows:
        results.append(result := bench.run(row, **sampling))
        unit = row.unit + ", with the prompts' KV given" * (row.output > 1)
        print(f"  {row}: {result.headline:,.0f} {unit}")
        print(
            f"    A step took {1000 * result.seconds / result.steps:,.1f} ms. The network would carry "
            f"{result.network_bytes_per_step / 1e6:,.1f} MB a step from this rank, and as much to it.",
            flush=True,
        )
    return {
        "device": card,
        "setup": {**engine.fingerprint, **sampling, "torch": str(torch.__version__)},
        "peer": None,
        "rows": results,
        "start_up_seconds": start_up,
        "kv_pool_gib": sum(pool.nbytes for pool in engine.runner.pools) / 2**30,
        "single_rank_layouts": [layout] * len(rows),
    }


def bench_single_rank(
    model: ModelConfig,
    settings: EngineConfig,
    speculation: SpeculationConfig,
    rows: "list[BatchShape]",
    sampling: dict[str, float],
    json_file: Path | None,
) -> None:
    from pdserve.bench.micro.engine import FORMAT_VERSION

    *earlier, last = _layouts(model.model_path, settings, rows)
    print(
        "THE NETWORK IS LEFT OUT: tokens are routed evenly, and local copies replace collectives.", flush=True
    )
    parts = []
    for config, own_rows in earlier:  # an engine keeps its memory until its process ends
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            parts.append(process.submit(_measure, model, config, speculation, own_rows, sampling).result())
    parts.append(_measure(model, last[0], speculation, last[1], sampling))
    lists = {key: [each for part in parts for each in part[key]] for key in ("rows", "single_rank_layouts")}
    save_json(json_file, {"format": "pdserve.bench.engine", "version": FORMAT_VERSION, **parts[0], **lists})
