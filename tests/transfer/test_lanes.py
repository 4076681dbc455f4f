"""Cutting writes into stripes, and what is reported when stripes fail."""

import queue
import random
import threading

import pytest

from pdserve.common.peers import Endpoint
from pdserve.common.system.memory import host_region
from pdserve.transfer.io.send_queues import MAX_SPANS, SendQueues, StillInFlight, batches
from pdserve.transfer.plan import Span
from pdserve.transfer.transport import WriteResult


def each_byte(spans):
    return [(span.source + at, span.target + at) for span in spans for at in range(span.length)]


@pytest.mark.parametrize("most_bytes", [1, 7, 64, 10**6])
def test_batches_keep_every_byte_in_order_and_within_both_limits(most_bytes):
    draw = random.Random(most_bytes).randint
    spans = [Span("kv", draw(0, 999), draw(0, 999), draw(1, 9)) for _ in range(2500)]
    cut = list(batches(spans, most_bytes))
    assert each_byte(span for batch in cut for span in batch) == each_byte(spans)
    assert all(0 < len(batch) <= MAX_SPANS and len(each_byte(batch)) <= most_bytes for batch in cut)


class Stuck:
    def __init__(self, settles):
        self.sent, self.release, self.settles = 0, threading.Event(), settles

    def send(self, ticket, spans):
        self.sent += 1
        assert self.release.wait(60)
        raise StillInFlight("stuck", self.settles.get)

    def interrupt(self):
        pass

    def disconnect(self):
        pass


@pytest.mark.parametrize("learns", [True, False])
def test_a_failure_ends_the_queue_behind_it_and_drains_only_when_the_channel_says_so(learns):
    channel, first, second = Stuck(queue.SimpleQueue()), queue.SimpleQueue(), queue.SimpleQueue()
    lanes = SendQueues({"kv": host_region(1, 4096)}, lambda *_: channel, 1, stripe_bytes=1024)
    for results in (first, second):
        lanes.write("d", Endpoint("test", b""), 1, [Span("kv", 0, 0, 4096)], results.put)
    channel.release.set()
    assert first.get(timeout=60) == WriteResult("stuck", drained=False)
    assert second.get(timeout=60) == WriteResult("stuck", drained=True)
    assert channel.sent == 1 and first.empty()
    watchers = [thread for thread in threading.enumerate() if thread.name == "kv-drain"]
    channel.settles.put(learns)
    for watcher in watchers:
        watcher.join()
    assert first.empty() != learns
    assert not learns or first.get() == WriteResult("stuck", drained=True)
    lanes.close()
