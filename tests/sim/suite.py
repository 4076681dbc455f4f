"""The standard suite as an H100 ran it, beside simulations on estimated step times.

`python -m tests.sim.suite` prints the table of docs/planning.md. Nothing is fitted to these runs.
"""

from pdserve.bench.results.format import Slo
from pdserve.bench.workload.config import LoadConfig, WorkloadConfig
from pdserve.bench.workload.source import Workload
from pdserve.sim.cluster import ClusterSpec
from pdserve.sim.config import USUAL_CHUNK, Layout, Parallel
from pdserve.sim.replay import Simulation
from tests.sim.estimated import catalog_of

ROWS = ((1, 128, 512), (256, 256, 512), (256, 1024, 256), (64, 4096, 256), (64, 4096, 1), (4, 32768, 1))
# From `pdserve bench engine`: output tokens/s, or input tokens/s where a reply has one token.
MEASURED = {
    "8b": (191, 16_030, 6_077, 1_591, 44_606, 29_250),
    "8b-fp8": (306, 24_663, 9_938, 2_515, 70_808, 39_742),
    "0.6b": (1_240, 38_603, 17_797, 4_700, 404_611, 134_290),
    "30b-a3b": (342, 7_227, 3_463, 1_066, 70_539, 31_310),
    "16b-mla": (393, 17_190, 9_677, 2_641, 101_626, 59_812),
    "9b-hybrid": (180, 12_956, 6_083, 1_847, 43_787, 38_785),
    "20b-window": (470, 24_298, 11_570, 3_090, 85_625, 55_745),
}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}


def estimated_worker(case):
    catalog = catalog_of("8b", serving=FP8) if case == "8b-fp8" else catalog_of(case)
    catalog.sources.profiles.clear()
    return catalog.worker(Parallel(), USUAL_CHUNK)


def errors(case):
    """Each row's estimated time over its measured one, less 1."""
    worker = estimated_worker(case)
    setup = ClusterSpec(worker.profile, models={"colocated": worker})
    for (requests, prompt, output), measured in zip(ROWS, MEASURED[case], strict=True):
        schedule = Workload(WorkloadConfig(prompt, output, num_requests=requests), LoadConfig()).schedule()
        summary = Simulation(setup, Layout(colocated=1), Slo()).run(schedule).summary
        yield measured / (summary.output_tokens_per_s if output > 1 else summary.input_tokens_per_s) - 1


if __name__ == "__main__":
    print("| shape |", *(f"{requests} x {prompt} / {output} |" for requests, prompt, output in ROWS))
    print("| --- |" + " ---: |" * len(ROWS))
    for name in MEASURED:
        print(f"| `{name}` |", *(f"{error:+.0%} |" for error in errors(name)), flush=True)
