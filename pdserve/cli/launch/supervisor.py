"""The worker processes of `pdserve up`: their share of the machine, their output, restarts and end."""

import asyncio
import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import TextIO

from pdserve.common.config.engine import EngineConfig
from pdserve.common.errors import ERROR_PREFIX, UsageError
from pdserve.common.system.devices import gpu_memory
from pdserve.common.system.processes import death_with_parent
from pdserve.common.system.restarts import MOST_CRASHES, Restarts, describe_exit
from pdserve.router.server.service import Router

log = logging.getLogger(__name__)

SHARED_GPU_FRACTION = 0.9
STOP_SECONDS = 5.0


def share_machine(engine: EngineConfig, sizes: list[int]) -> list[EngineConfig]:
    """Settings for workers of these sizes. GPUs are dealt out in turn, and what is shared is divided."""
    threads = engine.cpu_threads or max(1, len(os.sched_getaffinity(0)) // sum(sizes))
    shares = [
        replace(engine, cpu_threads=threads, tp_size=n, ep_size=math.gcd(engine.ep_size, n)) for n in sizes
    ]
    gpus = 0 if engine.device == "cpu" else len(gpu_memory()) - engine.base_gpu_id
    if gpus < 1:
        return shares
    dealt: list[list[int]] = []  # each worker's GPU for each rank
    for size in sizes:
        first = dealt[-1][-1] + 1 if dealt else 0
        first = first if first + (size - 1) * engine.gpu_id_step < gpus else 0
        dealt.append([first + rank * engine.gpu_id_step for rank in range(size)])
    _warn_of_sharing(dealt, gpus, engine.base_gpu_id)
    tenants = Counter(gpu for own in dealt for gpu in own)
    for index, own in enumerate(dealt):
        most = max(tenants[gpu] for gpu in own)
        fraction = engine.mem_fraction_static or (SHARED_GPU_FRACTION / most if most > 1 else None)
        shares[index] = replace(
            shares[index], base_gpu_id=engine.base_gpu_id + own[0], mem_fraction_static=fraction
        )
    return shares


def _warn_of_sharing(dealt: list[list[int]], gpus: int, base: int) -> None:
    workers_on = Counter(gpu for own in dealt for gpu in set(own))
    if not (shared := sorted(base + gpu for gpu, count in workers_on.items() if count > 1)):
        return
    remedy = "run one worker with --colocated 1"
    if gpus >= len(dealt):
        remedy = f"give each its own with a --tp-size of at most {gpus // len(dealt)}, or {remedy}"
    elif gpus > 1:
        remedy = f"start at most {gpus} workers"
    log.warning(
        "workers share GPU%s %s, because %d workers need %d GPUs and this machine offers %d. They will "
        "take turns and divide the memory, so expect no gain from splitting. For speed, %s",
        "s" * (len(shared) > 1),
        ", ".join(map(str, shared)),
        len(dealt),
        sum(max(own) - min(own) + 1 for own in dealt),
        gpus,
        remedy,
    )


class WorkerProcess:
    """One worker's place in the cluster, which a new process takes when the last has exited."""

    def __init__(self, role: str, flags: list[str], environment: dict[str, str]) -> None:
        self.role = role
        self.given_up = False
        self._command = [sys.executable, "-m", "pdserve", "worker", *flags]
        self._environment = environment
        self._restarts = Restarts()
        self._error: str | None = None
        self._ready_at: float | None = None
        self._start_at: float | None = None  # of the next process, once this one has exited
        self._start()

    def failure(self) -> str | None:
        """Why the worker has exited, if it has."""
        status = self.process.poll()
        if status is None:
            return None
        self._relay.join(1)
        if status == -signal.SIGKILL and self._ready_at is None:
            return "a worker was killed, most likely for lack of memory: use a smaller model or pool"
        return self._error or f"a {self.role} worker {describe_exit(status)}"

    def keep_running(self, ready_pids: Collection[int]) -> None:
        """Call several times a second."""
        now = time.monotonic()
        if self._ready_at is None and self.process.pid in ready_pids:
            self._ready_at = now
        if self._start_at is not None:
            if now >= self._start_at:
                self._start()
        elif not self.given_up and (failure := self.failure()):
            served = None if self._ready_at is None else now - self._ready_at
            delay = self._restarts.delay(self.process.returncode, served)
            if delay is None:
                self.given_up = True
                log.error(
                    "giving up on a %s worker after %d crashes in a row: %s", self.role, MOST_CRASHES, failure
                )
            else:
                self._start_at = now + delay
                level = logging.WARNING if self.process.returncode else logging.INFO  # 0 is a drain
                log.log(level, "%s; starting another %s worker in %g s", failure, self.role, delay)

    def _start(self) -> None:
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            process_group=0,  # Ctrl-C goes to `up` alone, which stops things in order
            preexec_fn=death_with_parent(),  # even if `up` is killed outright
        )
        self._error = self._ready_at = self._start_at = None
        self._relay = threading.Thread(target=self._relay_log, args=[self.process.stderr], daemon=True)
        self._relay.start()

    def _relay_log(self, lines: TextIO) -> None:
        with lines:
            for line in lines:
                if line.startswith(ERROR_PREFIX):  # all workers would say the same: `up` says it once
                    self._error = line.removeprefix(ERROR_PREFIX).strip()
                else:
                    sys.stderr.write(line)


async def wait_until_open(workers: list[WorkerProcess], router: Router, transfer_timeout: float) -> None:
    """Raises the reason if a worker exits first, or if all are up and still cannot work together."""
    all_up_at = broken_at = math.inf
    while router.obstacle:
        for worker in workers:
            if failure := worker.failure():
                raise UsageError(failure)
        now, joined = time.monotonic(), router.workers.values()
        if len(joined) >= len(workers):
            all_up_at = min(all_up_at, now)
        is_broken = any(one.cannot_reach(other) for one in joined for other in joined)
        broken_at = min(broken_at, now) if is_broken else math.inf
        # A link gets a second try. Each transport's proof may take a whole time-out.
        if now - broken_at > transfer_timeout / 2 or now - all_up_at > 30 + 3 * transfer_timeout:
            raise UsageError(f"the workers are up but cannot serve together: {router.obstacle}")
        await asyncio.sleep(0.05)


async def keep_running(workers: list[WorkerProcess], router: Router) -> None:
    while not all(worker.given_up for worker in workers):
        ready_pids = {worker.info.pid for worker in router.ready}
        for worker in workers:
            worker.keep_running(ready_pids)
        await asyncio.sleep(0.1)
    raise UsageError(f"every worker keeps crashing: {workers[0].failure()}")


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
