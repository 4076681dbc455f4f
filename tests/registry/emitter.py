"""`python -m tests.registry.emitter URL [SECONDS]`: a prefill and a decode worker that start at once.

They have no model: every reply counts 0, 1, 2 and so on, a token every SECONDS.
After SIGUSR1 they serve on, but no longer renew their registrations.
"""

import os
import signal
import sys

from pdserve.bench.micro.router.workers import Script, serve_control
from pdserve.common.card import ModelCard
from pdserve.common.net.secret import AccessConfig
from pdserve.registry.embedded import announce_over_http
from pdserve.registry.etcd.directory import announce_in_etcd
from pdserve.registry.etcd.location import EtcdConfig, is_etcd, locate_etcd

MODULE = "tests.registry.emitter"
CARD = ModelCard("counter", "counter", None, "llama", [], 4096, 4096, [], {}, None, {}, {})


def main(url, interval="0.01"):
    access = AccessConfig(os.environ.get("PDSERVE_CLUSTER_SECRET"))

    renewers = []

    def announce(info):
        if is_etcd(url):
            renewers.append(announce_in_etcd(locate_etcd(url, EtcdConfig()), info, access))
        else:
            renewers.append(announce_over_http(url, info, access))

    def fall_silent(*_):
        for renewer in renewers:
            renewer.close()
        print("silent", flush=True)

    signal.signal(signal.SIGUSR1, fall_silent)
    serve_control(Script(CARD, list(range(4096)), [], float(interval)), access, announce)


if __name__ == "__main__":
    main(*sys.argv[1:])
