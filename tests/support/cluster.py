"""Real pdserve processes on loopback, and a small client for them."""

import itertools
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import launcher

START_SECONDS = 240
_port_numbers = itertools.count(secrets.randbelow(10000), 7)  # a server may also use the next few ports
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """A port below the kernel's ephemeral range, so that no connection takes it before its server listens.

    Pytest processes that run side by side each have a share of the ports.
    """
    share = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    size = 10000 // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    while True:
        port = 20000 + size * share + next(_port_numbers) % size
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def has_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition, seconds=30, what="the condition"):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"gave up on {what() if callable(what) else what} after {seconds} s"
        )
        time.sleep(0.05)
    return value


class Process:
    """A `pdserve` command. `prefix` goes before it, and `module` replaces the program.

    It is forked with its imports done (see `launcher`), unless it has a prefix or is `cold`.
    """

    def __init__(self, *arguments, env=None, prefix=(), module="pdserve", cold=False):
        self._log = tempfile.NamedTemporaryFile(prefix="pdserve-test-", suffix=".log")  # noqa: SIM115
        self.popen = (subprocess if cold else launcher).Popen(
            [*prefix, sys.executable, "-m", module, *map(str, arguments)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            cwd=launcher.ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
        )
        self.pid = self.popen.pid

    @property
    def log(self):
        """A router logs on its next tick, perhaps after the reply. So look for its lines with `wait_for`."""
        return Path(self._log.name).read_text(errors="replace")

    def stop(self):
        self.popen.send_signal(signal.SIGCONT)
        self.popen.send_signal(signal.SIGINT)
        try:
            self.popen.wait(15)
        except subprocess.TimeoutExpired:
            self.popen.kill()
            self.popen.wait()


class Cluster:
    """A router's URL and the processes behind it. Use it as a context manager."""

    def __init__(self, host="127.0.0.1", port=None):
        self.host, self.port = host, port or free_port()
        self.url = f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"
        self.processes = []
        self.headers = {}
        self._readings = 1

    @classmethod
    def up(cls, model, *flags, **options):
        """`pdserve up` on the CPU, ready to serve. Later flags win."""
        cluster = cls()
        cluster.run("up", model, "--port", cluster.port, "--device", "cpu", *flags, **options)
        try:
            cluster.wait_ready()
        except BaseException:
            cluster.stop()
            raise
        return cluster

    def run(self, *arguments, **options):
        self.processes.append(Process(*arguments, **options))
        return self.processes[-1]

    def add_router(self, *flags, **options):
        if "--router-processes" in flags:
            # Each call reaches any one process. So many calls miss a given one less than once in a million.
            self._readings = 1 + 20 * (int(flags[flags.index("--router-processes") + 1]) - 1)
        return self.run("router", "--host", self.host, "--port", self.port, *flags, **options)

    def add_worker(self, model, mode, *flags, **options):
        usual = (
            "--model-path",
            model,
            "--disaggregation-mode",
            mode,
            "--registry",
            self.url,
            "--device",
            "cpu",
        )
        return self.run("worker", *usual, *flags, **options)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.stop()
        if kind:
            print(self.logs)

    def stop(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Process.stop, self.processes))

    @property
    def logs(self):
        return "\n".join(process.log[-6000:] for process in self.processes)

    def open(self, path, body=None, timeout=120):
        """The raw response; a POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self.headers}
        return _opener.open(urllib.request.Request(self.url + path, data, headers), timeout=timeout)

    def call(self, path, body=None, timeout=120):
        """The status and the JSON body; status 0 if nothing listens."""
        try:
            with self.open(path, body, timeout) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)
        except (urllib.error.URLError, ConnectionError):
            return 0, None

    def wait_everywhere(self, condition, seconds=30, what="the condition"):
        """`wait_for`, until it holds in each of the router's processes, which hear news one by one."""

        def holds():
            for _ in range(self._readings):
                if not (value := condition()):
                    break
            return value

        return wait_for(holds, seconds, what)

    def wait_ready(self, workers=None):
        """Until a request can be served; with `workers`, until that many are ready and linked."""

        def ready():
            assert any(process.popen.poll() is None for process in self.processes), self.logs
            if self.call("/health")[0] != 200:
                return False
            serving = [worker for worker in self.workers() if worker["state"] == "ready"]
            links = [
                sender["links"].get(receiver["id"], {})
                for sender, receiver in itertools.product(serving, serving)
                if (sender["role"], receiver["role"]) == ("prefill", "decode")
                and sender.get("weight_version") == receiver.get("weight_version")
            ]
            return workers is None or (len(serving) == workers and all("transport" in link for link in links))

        self.wait_everywhere(ready, START_SECONDS, lambda: f"the cluster {self.call('/health')}\n{self.logs}")

    def workers(self, role=None):
        status, listing = self.call("/workers")
        assert status == 200, (status, listing, self.logs)
        return [worker for worker in listing if role in (None, worker["role"])]

    def counter(self, role, name):
        """It lags behind the replies: wait for the value that you expect."""
        return sum(worker["counters"][name] for worker in self.workers(role))

    def counter_after_a_probe(self, role, name):
        """Send a one-token request, and wait until the prefill worker's counters show it."""
        seen = self.counter("prefill", "tokens_generated")
        self.generate([5], 1)
        wait_for(lambda: self.counter("prefill", "tokens_generated") > seen)
        self.wait_clean()
        return self.counter(role, name)

    def wait_clean(self, seconds=30):
        """Until no page is used or quarantined."""

        def clean():
            ready = [worker for worker in self.workers() if worker["state"] == "ready"]
            return all(w["pages"]["free"] + w["pages"]["cached"] == w["pages"]["total"] for w in ready)

        self.wait_everywhere(clean, seconds, lambda: f"every page coming back: {self.workers()}")

    def generate(self, prompt, count, **sampling):
        """The ids of a reply of exactly `count` tokens: greedy, unless `sampling` says otherwise."""
        status, reply = self.call("/generate", generate_body(prompt, count, **sampling))
        assert status == 200, (status, reply)
        return reply["output_ids"]

    def generate_all(self, prompts, count, **sampling):
        """One request for each prompt, all at once."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, count, **sampling), prompts))

    def stream(self, prompt, count, **sampling):
        """The reply's ids so far, at each event. Closing the iterator drops the connection."""
        with self.open("/generate", generate_body(prompt, count, **sampling) | {"stream": True}) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    assert "error" not in event, event
                    yield event["output_ids"]


def generate_body(prompt, count, **sampling):
    params = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True} | sampling
    return {"input_ids": prompt, "sampling_params": params}
