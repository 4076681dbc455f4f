"""A worker's memory and one transport in a process of their own, driven by JSON lines."""

import json
import os
import sys
import time
from collections import defaultdict

from pdserve.bench.micro.transfer.pool import SyntheticPool
from pdserve.common.peers import Endpoint
from pdserve.common.system.memory import KV_REGION
from pdserve.transfer.catalog import open_transports
from pdserve.transfer.gate import Gate
from pdserve.transfer.plan import Span, plan_pages
from pdserve.transfer.probe import ProbeBuffer
from pdserve.transfer.transport import TransportContext


class Commands:
    def open(self, transport, worker_id, pages, page_bytes, device, host, **settings):
        self.pool = SyntheticPool(pages, page_bytes, device)
        self.probes = ProbeBuffer(self.pool.regions)
        regions = self.probes.regions
        self.gate = Gate({name: region.page_bytes for name, region in regions.items()})
        self.context = TransportContext(worker_id, regions, self.gate, host, host, **settings)
        self.reported = defaultdict(list)
        return self._open(transport)

    def reopen(self):
        self.transport.close()
        return self._open(self.transport.endpoint.transport)

    def _open(self, transport):
        self.transport = open_transports(transport, self.context)[transport]
        endpoint = self.transport.endpoint
        return [transport, endpoint.details.hex(), endpoint.one_sided, endpoint.rdma, endpoint.scope]

    def fill(self, seed):
        self.pool.fill(seed, [0, *self.pool.pages])
        return self.checksums()

    def checksums(self):
        return self.pool.checksums([0, *self.pool.pages])

    def page(self, number):
        return self.pool.load(number).hex()

    def grant(self, ticket, pages):
        self.gate.open(ticket, pages)

    def revoke(self, ticket):
        return self.gate.close(ticket)

    def write(self, name, peer_id, endpoint, ticket, sources, targets):
        spans = plan_pages(KV_REGION, self.pool.region.page_bytes, sources, targets)
        self.write_spans(name, peer_id, endpoint, ticket, spans)

    def write_spans(self, name, peer_id, endpoint, ticket, spans):
        peer = Endpoint(endpoint[0], bytes.fromhex(endpoint[1]), *endpoint[2:])
        self.transport.write(
            peer_id, peer, ticket, [Span(*span) for span in spans], self.reported[name].append
        )

    def reports(self, name):
        return [[result.error, result.drained] for result in self.reported[name]]

    def forget(self, peer_id):
        self.transport.forget(peer_id)

    def busy_share(self, seconds):
        before = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - before) / seconds

    def close(self):
        self.transport.close()


def obey(commands):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the libraries print to standard output
    for line in sys.stdin:
        name, arguments, keywords = json.loads(line)
        print(json.dumps(getattr(commands, name)(*arguments, **keywords)), file=replies, flush=True)
    commands.close()


if __name__ == "__main__":
    obey(Commands())
