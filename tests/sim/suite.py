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
    "8b": (190, 15_595, 5_921, 1_536, 43_132, 28_091),
    "0.6b": (1_240, 38_603, 17_797, 4_700, 404_611, 134_290),
    "16b-mla": (401, 16_788, 8_563, 2_564, 97_101, 57_162),
    "9b-hybrid": (180, 12_699, 5_973, 1_806, 42_409, 37_106),
    "20b-window": (460, 24_103, 11_421, 3_001, 80_682, 51_938),
    # Release 0.1.0 ran these two.
    "8b-fp8": (301, 25_154, 9_735, 2_419, 66_033, 36_640),
    "30b-a3b": (258, 6_891, 3_162, 997, 67_883, 30_663),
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
