"""How much a card gains by running decode attention beside a prompt's matrix products.

    python -m scripts.bench_overlap

Each kind of work runs without a pause, first alone and then beside the other: on two plain streams, and on
separate parts of the card's SMs (CUDA's green contexts). Neither waits for the other, so no schedule of real
steps can gain more. The sum of the two rates is 1 if they might as well have taken turns.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from cuda.bindings import driver

from pdserve.bench.compare.power import PowerMeter
from pdserve.kernels.cuda.attention.decode import attend_decodes, plan_decodes
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.cuda.linear.matmul import MatmulTile, matmul
from pdserve.kernels.interface import Attention, Batch

SETTLE_SECONDS, TIMED_SECONDS = 1.2, 1.3  # nvidia-smi reports the mean power of the last second
TOKENS, HIDDEN, INNER = 4096, 4096, 14336  # the gated layer of the 8B shape
DECODES, PAGES, PAGE, HEADS, KV_HEADS, DIM = 128, 32, 64, 32, 8, 128
ATTENTION_SMS = (16, 24, 32, 48)

Work = Callable[[], object]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def products(gpu: Gpu) -> Work:
    x, weight, out = randn(TOKENS, HIDDEN), 0.02 * randn(2 * INNER, HIDDEN), randn(TOKENS, INNER)
    return lambda: matmul(gpu, x, weight, out, MatmulTile(128, 256, 64, 8, 4), "silu")


def decodes(gpu: Gpu) -> Work:
    cache, qkv = randn(DECODES * PAGES, KV_HEADS, 2, PAGE, DIM), randn(DECODES, (HEADS + 2 * KV_HEADS) * DIM)
    attention = Attention(HEADS, KV_HEADS, DIM, randn(PAGES * PAGE, DIM).float())
    table = torch.randperm(len(cache), dtype=torch.int32, device="cuda").view(DECODES, PAGES)
    slots, out = torch.arange(DECODES).to(table), randn(DECODES, HEADS, DIM)
    positions, count = torch.full_like(slots, PAGES * PAGE - 1), slots.new_tensor([DECODES])
    plan = plan_decodes(
        gpu, Batch(positions, slots, table, count, DECODES, slots[:0], []), attention, qkv.dtype
    )
    return lambda: attend_decodes(gpu, qkv, attention, cache, table, plan, out)


def checked(call: Callable[..., tuple[Any, ...]], *arguments: object) -> list[Any]:
    status, *values = call(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise SystemExit(f"{call.__name__} failed: {status.name}")
    return values


def partition(sms: int) -> list[tuple[torch.cuda.Stream, int]]:
    """A stream on that many SMs and one on the rest, each with its number of SMs."""
    (device,) = checked(driver.cuDeviceGet, torch.cuda.current_device())
    (whole,) = checked(
        driver.cuDeviceGetDevResource, device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    )
    groups, _, rest = checked(driver.cuDevSmResourceSplitByCount, 1, whole, 0, sms)
    parts = []
    for part in groups[0], rest:
        (description,) = checked(driver.cuDevResourceGenerateDesc, [part], 1)
        flag = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        (context,) = checked(driver.cuGreenCtxCreate, description, device, flag)
        (stream,) = checked(
            driver.cuGreenCtxStreamCreate, context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0
        )
        parts.append((torch.cuda.ExternalStream(int(stream)), part.sm.smCount))
    return parts


def launches_a_second(stream: torch.cuda.Stream, work: Work, start: float) -> float:
    ends: list[float] = []
    with torch.cuda.stream(stream):
        previous = stream.record_event()
        while time.time() < start + TIMED_SECONDS:
            for _ in range(8):
                work()
            queued = stream.record_event()
            previous.synchronize()  # one batch behind, so that the stream is never empty
            previous = queued
            ends += [time.time()] * (time.time() >= start)
        stream.synchronize()
    return 8 * (len(ends) - 1) / (ends[-1] - ends[0])


def together(meter: PowerMeter, *jobs: tuple[torch.cuda.Stream, Work]) -> tuple[list[float], str]:
    for _, work in jobs:
        work()
    torch.cuda.synchronize()
    start = time.time() + SETTLE_SECONDS
    with ThreadPoolExecutor() as pool:
        rates = list(pool.map(lambda job: launches_a_second(*job, start), jobs))
    use = meter.between(start, start + TIMED_SECONDS)
    return rates, f"{use.watts:.0f} W, {use.sm_mhz:.0f} MHz" if use else "no power reading"


def main() -> None:
    gpu, streams = Gpu.of(torch.device("cuda")), (torch.cuda.Stream(), torch.cuda.Stream())
    attend = decodes(gpu)
    with PowerMeter() as meter:
        print(f"{meter.machine.card}, with a limit of {meter.machine.power_limit_watts} W")
        (multiplied,), power = together(meter, (streams[0], products(gpu)))
        print(f"products alone: {multiplied * 4 * TOKENS * HIDDEN * INNER / 1e12:.0f} TFLOP/s, {power}")
        (attended,), power = together(meter, (streams[0], attend))
        kv_bytes = DECODES * PAGES * PAGE * KV_HEADS * DIM * 4
        print(f"attention alone: {attended * kv_bytes / 1e12:.2f} TB/s, {power}")
        for sms in 0, *ATTENTION_SMS:
            (few, _), (many, rest) = partition(sms) if sms else [(each, gpu.num_sms) for each in streams]
            rates, power = together(meter, (many, products(replace(gpu, num_sms=rest))), (few, attend))
            shares = rates[0] / multiplied, rates[1] / attended
            name = f"{gpu.num_sms - rest} SMs for attention" if sms else "two streams"
            print(
                f"{name}: products {shares[0]:.2f} + attention {shares[1]:.2f} = {sum(shares):.2f}, {power}"
            )


if __name__ == "__main__":
    main()
