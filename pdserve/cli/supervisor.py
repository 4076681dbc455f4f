"""The worker processes of `pdserve up`: their share of the machine, their output and their end."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace

from pdserve.common.config import EngineConfig
from pdserve.common.errors import ERROR_PREFIX, UsageError

SHARED_GPU_FRACTION = 0.9
STOP_SECONDS = 5.0
PR_SET_PDEATHSIG = 1


def _gpu_count() -> int:
    """Asked of the driver, since the router's process does not import torch."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def share_machine(engine: EngineConfig, workers: int) -> list[EngineConfig]:
    """Each worker's settings: GPUs are dealt out in turn, and shared memory and cores are divided."""
    threads = engine.cpu_threads or max(1, len(os.sched_getaffinity(0)) // workers)
    gpus = 0 if engine.device == "cpu" else _gpu_count() - engine.base_gpu_id
    if gpus < 1:
        return [replace(engine, cpu_threads=threads)] * workers
    dealt = [engine.base_gpu_id + index % gpus for index in range(workers)]
    shares = [SHARED_GPU_FRACTION / dealt.count(gpu) if dealt.count(gpu) > 1 else None for gpu in dealt]
    return [
        replace(
            engine,
            cpu_threads=threads,
            base_gpu_id=gpu,
            mem_fraction_static=engine.mem_fraction_static or share,
        )
        for gpu, share in zip(dealt, shares, strict=True)
    ]


class WorkerProcess:
    def __init__(self, flags: list[str], environment: dict[str, str]) -> None:
        prctl = ctypes.CDLL(None).prctl
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pdserve", "worker", *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,  # Ctrl-C goes to `up` alone, which stops things in order
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),  # even if `up` is killed outright
        )
        self._error: str | None = None
        self._relay = threading.Thread(target=self._relay_log, daemon=True)
        self._relay.start()

    def failure(self) -> UsageError | None:
        """Why the worker has exited, if it has."""
        status = self.process.poll()
        if status is None:
            return None
        self._relay.join(1)
        if status == -signal.SIGKILL:
            return UsageError(
                "a worker was killed, most likely for lack of memory: use a smaller model or pool"
            )
        return UsageError(self._error or f"a worker exited with status {status}: its log is above")

    def _relay_log(self) -> None:
        assert self.process.stderr
        for line in self.process.stderr:
            if line.startswith(ERROR_PREFIX):  # all workers would say the same: `up` says it once
                self._error = line.removeprefix(ERROR_PREFIX)
            else:
                sys.stderr.write(line)


def stop_all(workers: list[WorkerProcess]) -> None:
    try:
        for worker in workers:
            worker.process.send_signal(signal.SIGINT)
        for worker in workers:
            worker.process.wait(STOP_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        pass
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.wait()
