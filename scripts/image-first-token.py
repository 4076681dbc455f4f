"""image-first-token.py URL: the time to a first token after one new image, beside the GPU's share of it.

The cluster needs one worker, on this machine, with `--torch-profiler-dir`.
"""

import gzip
import json
import subprocess
import sys

from pdserve.registry.calls import call

PROFILED_REQUESTS = 4


def send_images(url: str, count: int, seed: int, *flags: str) -> None:
    load = ("--images", "1", "--input-len", "32", "--output-len", "1", "--concurrency", "1")
    command = [sys.executable, "-m", "pdserve", "bench", "serve", "--url", url, "--endpoint", "generate"]
    subprocess.run([*command, *load, "--num-requests", str(count), "--seed", str(seed), *flags], check=True)


def busy_ms(path: str) -> float:
    """Kernels may overlap, so each counts only from the end of those before it."""
    with gzip.open(path) as trace:
        events = [event for event in json.load(trace)["traceEvents"] if event.get("cat") == "kernel"]
    busy = end = 0.0
    for event in sorted(events, key=lambda event: event["ts"]):
        start, end = max(event["ts"], end), max(event["ts"] + event["dur"], end)
        busy += end - start
    return busy / 1000


def main(url: str) -> None:
    send_images(url, 20, 1)
    call("POST", url, "/start_profile", {}, b'{"activities": ["GPU"]}')
    send_images(url, PROFILED_REQUESTS, 2, "--warmup-requests", "0")
    [path] = json.loads(call("POST", url, "/stop_profile", {}).body)["traces"].values()
    print(f"The GPU ran kernels for {busy_ms(path) / PROFILED_REQUESTS:.1f} ms a request.")


if __name__ == "__main__":
    main(*sys.argv[1:])
