"""`pdserve bench speculation`"""

from dataclasses import asdict, replace
from enum import StrEnum, auto
from functools import partial
from typing import Annotated

import typer

from pdserve.cli.settings.options import RANK_SETTINGS, JsonFile, save_json, with_settings
from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.errors import UsageError
from pdserve.engine.scheduling.draft_policy import ROUND_ROWS

GPU_SHARE = 0.46  # for each of the two engines


class Scenario(StrEnum):
    ROUND = auto()
    MISS = auto()
    FULL = auto()
    EDIT = auto()
    CHAT = auto()


WORKLOAD_HELP = (
    "round: the time of one verification step against one plain step. miss: one random prompt. full: "
    "--max-running-requests random prompts. edit: prompts that edit or quote their input. chat: open "
    "questions. Repeatable. Default: edit and chat for a chat model, else the others."
)


@partial(with_settings, unlisted=RANK_SETTINGS)
def bench_speculation(
    model: ModelConfig,
    settings: EngineConfig,
    speculation: SpeculationConfig,
    workload: Annotated[list[Scenario] | None, typer.Option(help=WORKLOAD_HELP)] = None,
    tokens: Annotated[int, typer.Option(min=4, help="Maximum output tokens per request.")] = 256,
    repeats: Annotated[int, typer.Option(min=1, help="Times to run each workload.")] = 3,
    batch_size: Annotated[int, typer.Option(min=1, help="Requests in a step of the round workload.")] = 1,
    json_file: JsonFile = None,
) -> None:
    """Compare an engine that speculates with one that does not."""
    if not speculation.speculative_algorithm:
        raise UsageError("there is nothing to compare: give --speculative-algorithm")
    is_ngram = speculation.speculative_algorithm == "NGRAM"
    if is_ngram and Scenario.ROUND in (workload or []):
        raise UsageError("--workload round needs a draft in every step, which NGRAM may lack: leave it out")
    if batch_size > (most := min(ROUND_ROWS[-1], settings.max_running_requests)):
        raise UsageError(f"a round has at most {most} requests here: lower --batch-size")

    import torch

    from pdserve.bench.micro.speculation import FORMAT_VERSION, SpeculationBench
    from pdserve.common.system.console import new_table, plain_console
    from pdserve.engine.engine import Engine, EngineSettings
    from pdserve.engine.plan import choose_device

    device, progress = choose_device(settings), plain_console(stderr=True)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if device.type == "cpu":  # overlap gains nothing here, and without it the engines can alternate by step
        settings = replace(settings, disable_overlap_schedule=True)
    elif not settings.mem_fraction_static:
        settings = replace(settings, mem_fraction_static=GPU_SHARE)
    with progress.status(f"Starting two engines on {card}"):
        speculative = Engine(EngineSettings(model, settings, speculation))
        plain = Engine(EngineSettings(model, settings))
    random = [Scenario.MISS, Scenario.FULL] if is_ngram else [Scenario.ROUND, Scenario.MISS, Scenario.FULL]
    usual = [Scenario.EDIT, Scenario.CHAT] if plain.card.chat_templates else random
    bench, results = SpeculationBench(plain, speculative, tokens, repeats), []
    for each in workload or usual:
        with progress.status(f"Running {each}"):
            results.append(bench.run(each.value, batch_size))

    name = f"{speculation.speculative_algorithm} with up to {speculation.most_drafts} drafts"
    print(f"{model.model_path}, {name}, measured on {card}")
    table = new_table("workload", "unit", "plain", "drafting", "ratio", "tokens a round", "same output")
    for result in results:
        length = f"{result.accept_length:.2f}" if result.accept_length else "no rounds"
        figures = f"{result.plain:,.2f}", f"{result.speculative:,.2f}", f"{result.ratio:.3f}"
        table.add_row(result.workload, result.unit, *figures, length, "yes" if result.identical else "no")
    plain_console().print(table)
    document = {
        "format": "pdserve.bench.speculation",
        "version": FORMAT_VERSION,
        "device": card,
        "setup": {**speculative.fingerprint, **asdict(speculation), "torch": str(torch.__version__)},
        "round_batch_size": batch_size,
        "rows": results,
    }
    save_json(json_file, document)
