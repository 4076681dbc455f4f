"""A real etcd on loopback."""

import shutil
import signal
import socket
import subprocess
import tempfile

import pytest

from tests.support.cluster import free_port, wait_for


class Etcd:
    """Use it as a context manager. `peers` maps the names of a cluster's members to their peer ports."""

    def __init__(self, *flags, scheme="http", name="alone", peers=None):
        pytest.importorskip("aetcd", reason="needs the etcd extra")
        if not shutil.which("etcd"):
            pytest.skip("needs etcd: run scripts/install-etcd")
        self.port, peers = free_port(), peers or {name: free_port()}
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"etcd://{self.address}"
        client, peer = f"{scheme}://{self.address}", f"http://127.0.0.1:{peers[name]}"
        members = ",".join(f"{member}=http://127.0.0.1:{port}" for member, port in peers.items())
        self._command = [
            *("etcd", "--name", name, "--initial-cluster", members, *map(str, flags)),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
        ]

    def start(self):
        self._data = tempfile.TemporaryDirectory(prefix="pdserve-etcd-")
        command = [*self._command, "--data-dir", self._data.name]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_for(self._listens, what="etcd starting")

    def stop(self):
        self._process.kill()
        self._process.wait()
        self._data.cleanup()

    def restart_empty(self):
        self.stop()
        self.start()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def wake(self):
        self._process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
