"""A worker that was refused must not take the cluster over when a router starts."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

from pdserve.common.net.secret import AccessConfig
from pdserve.common.peers import WorkerInfo
from pdserve.registry.embedded import announce_over_http
from pdserve.registry.etcd.directory import EtcdDirectory, announce_in_etcd
from pdserve.registry.etcd.location import EtcdConfig, locate_etcd
from tests.registry.etcd_server import Etcd
from tests.support.cluster import wait_for


def worker(name):
    return WorkerInfo(name, "127.0.0.1:1", "decode", 1, "", {}, 64, 16, 4, 4)


def test_a_refused_worker_lets_others_register_first_and_then_takes_its_turn():
    calls = []

    class Router(BaseHTTPRequestHandler):
        """It refuses the worker twice while serving, and then restarts empty."""

        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            statuses = {"GET": 200, "POST": 409} if len(calls) < 3 else {"GET": 503, "POST": 200}
            calls.append((self.command, statuses[self.command]))
            self.send_response_only(statuses[self.command])
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": "it differs"}}).encode())

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Router) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with closing(announce_over_http(url, worker("odd"), AccessConfig())):
            wait_for(lambda: ("POST", 200) in calls)
        server.shutdown()
    assert calls[:5] == [("POST", 409), ("GET", 200), ("POST", 409), ("GET", 503), ("GET", 503)]


def test_etcd_lists_the_oldest_worker_first():
    with Etcd() as etcd:
        location, access = locate_etcd(etcd.url, EtcdConfig()), AccessConfig()
        with closing(announce_in_etcd(location, worker("old"), access)):
            with closing(EtcdDirectory(location, access)) as before:
                wait_for(before.listing)
            with (
                closing(announce_in_etcd(location, worker("new"), access)),
                closing(EtcdDirectory(location, access)) as watching,
            ):
                wait_for(lambda: len(watching.listing()) == 2)
                with closing(EtcdDirectory(location, access)) as after:
                    assert list(wait_for(after.listing)) == ["old", "new"]
