"""A peer with the real WorkerCore on top, and a model that is a hash of the KV that it reads."""

import hashlib
import queue
import zlib
from collections import defaultdict

import msgspec

from pdserve.cache.manager import CacheConfig
from pdserve.common.card import ModelCard
from pdserve.common.config.handoff import HandoffConfig
from pdserve.common.layout import PoolLayout, Shard
from pdserve.common.messages import ToWorker
from pdserve.common.peers import WorkerInfo
from pdserve.common.system.memory import KV_REGION
from pdserve.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from pdserve.engine.step import StepResult
from pdserve.transfer.plan import plan_ranks
from pdserve.worker.core import WorkerCore
from pdserve.worker.executor.transfers import Transfers
from tests.transfer.peer_process import Commands, obey
from tests.transfer.peers import take_outbox

PAGE_SIZE = 4
VOCABULARY = 50000


def kv_of(token, position, size):
    return hashlib.sha256(f"{token}/{position}".encode()).digest() * (size // 32)


def next_token(kv):
    return zlib.crc32(b"".join(kv)) % VOCABULARY


class CoreCommands(Commands):
    def open(self, *arguments, **settings):
        endpoint = super().open(*arguments, **settings)
        name, pages = self.context.worker_id, len(self.pool.pages)
        info = WorkerInfo(
            name, name, "colocated", 0, "", {}, 4096, PAGE_SIZE, pages, 4, (self.transport.endpoint,)
        )
        card = ModelCard("hash", "hash", None, "hash", [], VOCABULARY, 4096, [], {}, None, {}, {})
        scheduler = Scheduler(SchedulerConfig(CacheConfig(pages, PAGE_SIZE), chunk_tokens=50, max_running=4))
        layout = self.layout = PoolLayout.opaque(self.pool.region.page_bytes)
        self.transfers = Transfers([self], {KV_REGION: layout}, lambda *call: self.finished.put(call))
        self.core = WorkerCore(info, card, scheduler, self.transfers, {KV_REGION: layout}, HandoffConfig())
        self.tables = defaultdict(dict)
        self.finished = queue.SimpleQueue()
        return endpoint

    def call(self, command, done):
        """This process is the only rank: it has a gate and a probe buffer."""
        command.run(self, done)

    def turn(self, now, messages):
        """One pass of a worker's loop, with at most one step. Returns letters, outputs and the status."""
        core = self.core
        while not self.finished.empty():
            report, *outcome = self.finished.get()
            report(*outcome)
        for message in messages:
            core.handle(b"router", msgspec.msgpack.decode(bytes.fromhex(message), type=ToWorker), now)
        core.tick(now)
        core.advance(now)
        if step := core.plan(now):
            core.step_done(self._compute(step), now)
            core.advance(now)
        out = take_outbox(core)
        for peer in out.disconnects:
            self.transport.forget(peer.id)
        for write in out.writes:
            route, done = write.route, lambda r, w=write: self.finished.put((w.report, r.error, r.drained))
            spans = [span for move in write.moves for span in plan_ranks(self.layout, Shard(), Shard(), move)]
            self.transport.write(
                route.peer.id, route.endpoint, write.ticket, spans + [write.nonce] * bool(write.nonce), done
            )
        for job in out.nonce_jobs:
            self.transfers.run_nonce_job(job)
        letters = [msgspec.msgpack.encode(letter).hex() for _, letter in out.peer_messages]
        outputs = [[output.tokens, output.event] for output in out.outputs.get(b"router", [])]
        return letters, outputs, msgspec.to_builtins(core.status())

    def _compute(self, step):
        assert not step.page_copies
        for _, slot, index, page in step.page_updates:
            self.tables[slot][index] = page
        decodes = zip(step.decode_slots, step.decode_positions, step.decode_tokens, strict=True)
        rows = [(slot, position, [token], True) for slot, position, token in decodes]
        sampled = []
        for slot, start, tokens, samples, *_ in [*rows, *step.chunks]:
            for position, token in enumerate(tokens, start):
                cell = self._cell(slot, position)
                cell[:] = kv_of(token, position, len(cell))
            if samples:
                sampled.append(next_token(self._cell(slot, p) for p in range(start + len(tokens))))
        return StepResult(sampled)

    def _cell(self, slot, position):
        page = self.pool.load(self.tables[slot][position // PAGE_SIZE])
        size = len(page) // PAGE_SIZE
        return page[position % PAGE_SIZE * size :][:size]


if __name__ == "__main__":
    obey(CoreCommands())
