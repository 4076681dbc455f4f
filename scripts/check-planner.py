"""Compares the planner's estimates with what others have measured, and prints the tables of docs/planning.md.

    python scripts/check-planner.py [silicon_sample.csv [MODEL=config.json ...]]

The file is from ai-dynamo/aiconfigurator. Give a config for each of its models that is not a built-in shape.
"""

import csv
import json
import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.common.errors import UsageError
from pdserve.models.architectures import parse_spec
from pdserve.models.formats.settings import EVERY_MATRIX, Quantization, Scheme
from pdserve.models.shapes import SHAPES
from pdserve.sim.catalog import Catalog
from pdserve.sim.config import USUAL_CHUNK, Hardware, Parallel, PoolConfig
from pdserve.sim.estimate.cards import CARDS
from pdserve.sim.estimate.model import PlannedModel
from pdserve.sim.planning.arithmetic import Arithmetic, StepBudget, Traffic
from pdserve.sim.sources import Sources

POOL = PoolConfig(max_running_requests=1024)
CONFIGS = {
    "deepseek-ai/DeepSeek-R1": SHAPES["671b"],
    "deepseek-ai/DeepSeek-V3": SHAPES["671b"],
    "nvidia/DeepSeek-R1-NVFP4": SHAPES["671b"],
    "openai/gpt-oss-120b": SHAPES["120b-window"],
    "meta-llama/Llama-3.1-8B-Instruct": SHAPES["8b"],
    "nvidia/Llama-3.1-8B-Instruct-FP8": SHAPES["8b"],
}
SCHEMES = {"fp8": Scheme("fp8"), "fp4": Scheme("nvfp4", 16)}
# lmsys.org/blog/2025-05-05-large-scale-ep: tokens/s a host of 8 H100s, with DeepEP and two-batch overlap.
SGLANG_PREFILL, SGLANG_DECODE = {1024: 57_674, 2048: 54_543, 4096: 50_302}, 22_282


@cache
def catalog(name: str, precision: str, card: str, dispatch: str = "deepep", fp8_kv: bool = True) -> Catalog:
    """The file does not give the KV cache's type. It is taken to be fp8 where the weights are quantised."""
    spec = parse_spec(CONFIGS[name])
    is_as_published = spec.experts and (precision != "fp4" or spec.model_type == "gpt_oss")
    if not is_as_published:
        scheme = SCHEMES.get(precision)
        spec = replace(spec, quantization=scheme and Quantization(((EVERY_MATRIX, scheme),)))
    model = PlannedModel(spec, has_fp8_kv=fp8_kv and spec.quantization is not None)
    flags = {"assume_deepep": True} if dispatch == "deepep" else {"moe_a2a_backend": dispatch}
    hardware = Hardware(collective_gbps=CARDS[card].collective_gbps, **flags)
    return Catalog(Sources(name, hardware, {}, model, CARDS[card]), POOL)


def sglang_table() -> None:
    print(
        "| | SGLang, measured | estimate with DeepEP's traffic | error | pdserve with `nixl` | with `nccl` |"
    )
    print("| --- |" + " ---: |" * 5)
    catalogs = [
        catalog("deepseek-ai/DeepSeek-V3", "fp8", "h100", each, False) for each in ("deepep", "nixl", "nccl")
    ]

    def row(name: str, measured: int, parallel: Parallel, tokens: int, *step: object) -> None:
        same, *ours = (tokens / each.worker(parallel, 512).step_ms(*step) * 1000 for each in catalogs)
        cells = [f"{measured / 8:,.0f}", f"{same:,.0f}", f"{same * 8 / measured - 1:+.0%}"]
        print(f"| {' | '.join([name, *cells, *(f'{each:,.0f}' for each in ours)])} |")

    for length, measured in SGLANG_PREFILL.items():
        chunks = [(length, 0)] * (16384 // length)
        name = f"prefill on 32 GPUs, prompts of {length:,}"
        row(name, measured, Parallel(32, 32, 32, 1, 32, True), 16384, 0, 0, chunks)
    name = "decode on 72 GPUs, each with 256 requests of 2,000"
    row(name, SGLANG_DECODE, Parallel(72, 72, 72, 1, 32, True), 256, 256, 256 * 2000, [])


def layout(row: dict[str, str], has_experts: bool) -> Parallel | None:
    """None where the sizes contradict each other, as where a converter has multiplied two of them."""
    prefix = "" if row["mode"] == "agg" else "decode_"
    names = ("tp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size")
    tp, sets, expert_tp, ep = (int(row[prefix + name] or 1) for name in names)
    if min(tp, sets) > 1 or (has_experts and (expert_tp * ep != tp * sets or min(expert_tp, ep) > 1)):
        return None
    return Parallel(tp * sets, sets, ep if has_experts else 1)


def errors(row: dict[str, str]) -> tuple[float, float | None] | str:
    """Of TPOT, and of TTFT at a concurrency of up to 4; or why the row is left out."""
    if row["model_path"] not in CONFIGS:
        return "no config"
    concurrency = re.search(r"_c(\d+)_", row["id"])
    if not concurrency or (row["mode"] != "agg" and not row["decode_num_workers"]):
        return "no number of workers or requests"
    known = catalog(row["model_path"], row["precision"], row["system"].removesuffix("_sxm"))
    if not (parallel := layout(row, bool(known.sources.model.spec.experts))):
        return "contradictory sizes"
    try:
        model = known.worker(parallel, USUAL_CHUNK)
    except UsageError:
        return "a layout that pdserve refuses"
    prompt, output, requests = int(row["isl"]), int(row["osl"]), int(concurrency[1])
    ttft, tpot = float(row["silicon_ttft_ms"]), float(row["silicon_tpot_ms"])
    schedule = Workload(WorkloadConfig(prompt, output, num_requests=1), LoadConfig()).schedule()
    arithmetic = Arithmetic(model, POOL, Traffic(schedule, Slo(), 0, 1 << 30), Slo())
    # The load is closed-loop, and the requests that await their first token are not decoding.
    sets = parallel.attn_dp_size * int(row["decode_num_workers"] or 1)
    rows = requests * output * tpot / (ttft + output * tpot) / sets
    rows = max(1, min(round(rows), arithmetic.most_rows))
    if row["mode"] != "agg":
        return arithmetic.decoding(rows).tpot_ms / tpot - 1, None
    first = model.profile.request_ms + model.step_ms(0, 0, [(prompt, 0)], busy=1 / sets)
    first += 1.5 * arithmetic.decoding(rows).tpot_ms  # the steps in flight
    estimate = arithmetic.mixing(rows, StepBudget(USUAL_CHUNK), can_batch=False).tpot_ms
    return estimate / tpot - 1, first / ttft - 1 if requests <= 4 else None


def summary(found: list[float]) -> str:
    if not found:
        return "0 | | |"
    near = sum(abs(error) <= 0.3 for error in found) / len(found)
    return f"{len(found)} | {median(found):+.0%} | {median(map(abs, found)):.0%} | {near:.0%}"


def deployments_table(path: str) -> None:
    groups, left_out = defaultdict(list), Counter()
    with Path(path).open(newline="") as file:
        for row in csv.DictReader(file):
            if isinstance(found := errors(row), str):
                left_out[found] += 1
                continue
            spec = catalog(row["model_path"], row["precision"], "h100").sources.model.spec
            kind = "split" if row["mode"] != "agg" else "experts" if spec.experts else "dense"
            for group in (f"{row['system'].removesuffix('_sxm').upper()}, {kind}", "all"):
                groups[group].append(found)
    print("| TPOT | runs | median error | median size | within 30% |\n| --- | ---: | ---: | ---: | ---: |")
    for group, found in sorted(groups.items()):
        print(f"| {group} | {summary([tpot for tpot, _ in found])} |")
    print(f"| TTFT, all with up to 4 requests | {summary([t for _, t in groups['all'] if t is not None])} |")
    print("\nLeft out:", ", ".join(f"{count} with {reason}" for reason, count in left_out.most_common()))


if __name__ == "__main__":
    for model, _, file in (each.partition("=") for each in sys.argv[2:]):
        CONFIGS[model] = json.loads(Path(file).read_text())
    sglang_table()
    if sys.argv[1:]:
        print()
        deployments_table(sys.argv[1])
