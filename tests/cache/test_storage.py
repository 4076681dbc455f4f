"""Entries in a real folder and a real Mooncake Store, written and read by ranks of any layout."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from pdserve.common.config.engine import HostCacheConfig
from pdserve.common.errors import UsageError
from pdserve.common.hashing import CacheEntry
from pdserve.common.layout import KVLayout, PoolLayout, Shard, StateLayout
from pdserve.common.system.memory import host_region
from pdserve.storage.folder import FolderStore
from pdserve.storage.format import HEADER, entry_name, part_name, plan_entries
from pdserve.storage.rank import READERS, RankStorage
from pdserve.storage.store import StoreBuffer
from pdserve.storage.tasks import OpenStore, StorageTasks, check_storage
from pdserve.transfer.catalog import is_installed
from pdserve.transfer.gate import Gate
from pdserve.transfer.transport import TransportContext
from tests.cache.test_cluster import PAGE, PATIENT, ask, flush
from tests.conftest import SMALL_PAGES
from tests.support.cluster import Cluster, free_port, wait_for
from tests.support.models import random_prompt

LAYOUTS = {
    "kv": PoolLayout((KVLayout(3, 2, 4, 8, 2), KVLayout(2, 2, 4, 8, 2)), StateLayout(2, 4, 4, 4, 8, 3)),
    "draft": PoolLayout((KVLayout(1, 1, 4, 8, 2),)),
}
ENTRIES = [CacheEntry(group, bytes([number]) * 16) for number, group in enumerate([0, 1, None])]
TICKET = 1


class Ranks:
    """A worker's pools, full of noise."""

    def __init__(self, folder, size):
        shards, self.regions, self.ranks = Shard.all(size, 1), [], []
        self.pages = [[1], [2], list(range(3, 3 + LAYOUTS["kv"].of(shards[0]).state_pages))[::-1]]
        self.gate = Gate({})
        self.gate.open(TICKET, [])
        for shard, plans in zip(shards, plan_entries(LAYOUTS, shards), strict=True):
            regions = {name: host_region(16, each.of(shard).page_bytes) for name, each in LAYOUTS.items()}
            for region in regions.values():
                region.buffer[:] = random.Random(f"{size}{shard}").randbytes(region.size)
            context = TransportContext("worker", regions, self.gate)
            self.ranks.append(RankStorage(FolderStore(str(folder), 10**9), plans, context, len(ENTRIES)))
            self.regions.append(regions)

    def write(self):
        for rank in self.ranks:
            rank.write(ENTRIES, self.pages, lambda: None, (done := Future()).set_result)
            assert done.result() is None

    def read(self):
        """The first rank's error, if any."""
        outcomes = [Future() for _ in self.ranks]
        for rank, outcome in zip(self.ranks, outcomes, strict=True):
            rank.read(TICKET, ENTRIES, self.pages, lambda _, error, to=outcome: to.set_result(error))
            outcome.result()
        return next(filter(None, (each.result() for each in outcomes)), None)


def files(folder):
    return {path.name: path for path in Path(folder).glob("pdserve-kv-v1/*/*")}


def test_eviction_keeps_the_order_of_uses_that_follow_each_other_at_once(tmp_path):
    store, buffer = FolderStore(str(tmp_path), 41 * 4096), StoreBuffer(0, memoryview(bytes(4096)))
    names = [random.Random(n).randbytes(16).hex() for n in range(42)]
    for name in names[:40]:
        store.put(name, buffer, 4096)
    store.has(names[39::-1])
    for name in names[40:]:
        store.put(name, buffer, 4096)
    assert store.has(names) == [True] * 35 + [False] * 5 + [True] * 2


def test_an_emptied_folder_keeps_its_name(tmp_path):
    store = FolderStore(str(tmp_path), 10**6)
    shutil.rmtree(tmp_path / "pdserve-kv-v1")
    store.put("ab", StoreBuffer(0, memoryview(bytes(4096))), 8)
    assert FolderStore(str(tmp_path), 10**6).name == store.name


@pytest.mark.parametrize(("first", "second"), [(2, 4), (4, 2)])
def test_an_entry_is_unchanged_by_the_layouts_that_it_passes_through(first, second, tmp_path):
    """Four ranks have replicas of the two heads. Each worker reads one folder, and writes the next."""
    Ranks(tmp_path / "0", 1).write()
    for step, size in enumerate([first, second, 1]):
        reader, writer = (Ranks(tmp_path / str(step + n), size) for n in (0, 1))
        assert reader.read() is None
        for source, target in zip(reader.regions, writer.regions, strict=True):
            for name in LAYOUTS:
                target[name].buffer[:] = source[name].buffer
        writer.write()
    before, after = ({n: p.read_bytes() for n, p in files(tmp_path / step).items()} for step in "03")
    assert before == after and set(before) == set(map(entry_name, ENTRIES))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum is wrong"),
        (lambda data: data[: len(data) - 5], "bytes"),
        (lambda data: data + b"x", "bytes"),
        (lambda data: b"", "cut short"),
        (lambda data: bytes(len(data)), "not in version 1"),
        (lambda data: data[:10] + b"\2" + data[11:], "not in version 1"),
    ],
)
@pytest.mark.parametrize("writers", [1, 2])
def test_a_damaged_object_is_named_and_removed_so_that_it_is_stored_again(
    damage, complaint, writers, tmp_path
):
    writer, reader = Ranks(tmp_path, writers), Ranks(tmp_path, 1)
    writer.write()
    name = entry_name(ENTRIES[0])
    path = max(path for each, path in files(tmp_path).items() if each.startswith(name))
    path.write_bytes(damage(path.read_bytes()))
    assert complaint in reader.read() and name not in files(tmp_path)
    writer.write()
    assert reader.read() is None


@pytest.mark.parametrize("writers", [1, 2])
def test_one_failed_read_finds_all_the_damage_of_a_prefix(writers, tmp_path):
    many = [CacheEntry(0, bytes([number]) * 16) for number in range(60)]
    for rank in Ranks(tmp_path, writers).ranks:
        for entry in many:
            rank.write([entry], [[1]], lambda: None, (done := Future()).set_result)
            assert done.result() is None
    names = list(map(entry_name, many))
    for name in names[1:-1]:
        max(path for each, path in files(tmp_path).items() if each.startswith(name)).write_bytes(b"")
    (reader,) = Ranks(tmp_path, 1).ranks
    read = Future()
    reader.read(TICKET, many, [[1]] * 60, lambda arrived, _: read.set_result(arrived))
    assert read.result()[:2] == [True, False]
    wait_for(lambda: files(tmp_path).keys() & names == {names[0], names[-1]})


def test_another_entrys_file_is_not_taken_for_this_one(tmp_path):
    (ranks := Ranks(tmp_path, 1)).write()
    first, second = (files(tmp_path)[entry_name(entry)] for entry in ENTRIES[:2])
    first.write_bytes(second.read_bytes())
    assert "checksum is wrong" in ranks.read()


def test_a_read_that_was_given_up_writes_nothing(tmp_path):
    Ranks(tmp_path, 2).write()
    ranks = Ranks(tmp_path, 1)
    before = bytes(ranks.regions[0]["kv"].buffer)
    ranks.gate.close(TICKET)
    assert ranks.read() and bytes(ranks.regions[0]["kv"].buffer) == before


def test_late_bytes_of_a_failed_read_never_pass_for_a_later_entry(tmp_path, monkeypatch):
    """Over a network, they can land after the next entry's checksum has matched."""
    (ranks := Ranks(tmp_path, 1)).write()
    buffers, copying = {}, ranks.gate.copying

    def time_out(store, name, buffer):
        buffers[buffer.address] = buffer
        raise ConnectionError("too slow")

    def land_and_copy(ticket):
        for buffer in buffers.values():
            buffer.view[HEADER.size : HEADER.size + 8] = b"too late"
        return copying(ticket)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "get", time_out)
        for _ in range(READERS):
            assert ranks.read() == "too slow"
    monkeypatch.setattr(ranks.gate, "copying", land_and_copy)
    read = Future()
    ranks.ranks[0].read(TICKET, ENTRIES[:1], ranks.pages[:1], lambda arrived, _: read.set_result(arrived))
    assert read.result() == [False]


def test_writers_keep_a_shared_folder_under_its_limit_and_evict_the_least_recently_used(tmp_path):
    (tmp_path / "mine.txt").write_text("not the cache's")
    stores, buffer = (
        [FolderStore(str(tmp_path), 20 * 8192) for _ in range(4)],
        StoreBuffer(0, memoryview(bytes(8000))),
    )
    assert len({store.name for store in stores}) == 1
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: stores[n % 4].put(f"{n:02x}", buffer, 8000), range(200)))
    kept = sorted(files(tmp_path))
    assert 15 <= len(kept) <= 20
    for age, name in enumerate(kept):
        os.utime(files(tmp_path)[name], (age, age))
    assert stores[0].has([kept[0], "ff"]) == [True, False]
    for number in range(200, 210):
        stores[1].put(f"{number:02x}", buffer, 8000)
    assert stores[0].has(kept[:2]) == [True, False] and (tmp_path / "mine.txt").exists()
    with pytest.raises(OSError, match="larger than the --hicache-storage-size"):
        FolderStore(str(tmp_path), 100).put("00", buffer, 8000)


def test_an_entry_in_use_keeps_its_parts(tmp_path):
    store, buffer = FolderStore(str(tmp_path), 12 * 4096), StoreBuffer(0, memoryview(b"abc"))
    objects = ["00", part_name("00", ((0, 1),)), part_name("00", ((1, 2),))]
    for name in objects:
        store.put(name, buffer, 3)
        os.utime(files(tmp_path)[name], (0, 0))
    for number in range(1, 30):
        store.put(f"{number:02x}", buffer, 3)
        os.utime(files(tmp_path)[f"{number:02x}"], (number, number))
        store.has(["00"])
    assert set(objects) <= files(tmp_path).keys() and "01" not in files(tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "kv", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount: run as root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_disk_that_fills_before_the_limit_says_so_and_still_takes_new_entries(small_disk):
    store, buffer, errors = FolderStore(str(small_disk), 10**9), StoreBuffer(0, memoryview(bytes(8192))), []
    for number in range(256):
        try:
            store.put(f"{number:02x}", buffer, 8192)
        except OSError as error:
            errors.append(error.strerror)
    assert set(errors) == {"No space left on device"} and len(errors) < 20
    assert {path.stat().st_size for path in files(small_disk).values()} == {8192}
    assert len(files(small_disk)) > 100 and "00" not in files(small_disk) and any(store.has(["fe", "ff"]))


def test_a_rank_that_sees_another_folder_is_refused(tmp_path):
    first, other = (
        HostCacheConfig(hicache_storage_backend="file", hicache_storage_path=str(tmp_path / name))
        for name in "ab"
    )
    tasks, replies = StorageTasks(TransportContext("worker", {}, Gate({}))), []
    tasks.run(OpenStore(other, check_storage(first), [], 1), lambda _, error, __: replies.append(error))
    assert "all of this worker's hosts share" in replies[0]


def test_a_dead_writers_temporary_file_blocks_an_entry_only_for_a_while(tmp_path):
    store, buffer = FolderStore(str(tmp_path), 10**6), StoreBuffer(0, memoryview(b"abc"))
    store.put("00", buffer, 3)
    unfinished = files(tmp_path)["00"].rename(f"{files(tmp_path)['00']}.tmp")
    store.put("00", buffer, 3)
    assert store.has(["00"]) == [False]
    os.utime(unfinished, (0, 0))
    store.put("00", buffer, 3)
    assert list(files(tmp_path)) == ["00"]


@pytest.mark.parametrize(
    ("backend", "path", "complaint"),
    [
        ("file", None, "needs --hicache-storage-path"),
        ("file", "/dev/null/kv", "cannot be used"),
        ("mooncake", "/data/kv", "is not the HOST:PORT"),
        (None, "/data/kv", "add --hicache-storage-backend"),
    ],
)
def test_bad_settings_are_named(backend, path, complaint):
    with pytest.raises(UsageError, match=complaint):
        check_storage(HostCacheConfig(hicache_storage_backend=backend, hicache_storage_path=path))


def start_mooncake(stack, program, *flags):
    process = subprocess.Popen(
        [Path(sys.executable).parent / program, *flags],
        env=os.environ | {"MC_FORCE_TCP": "1"},
        stderr=subprocess.DEVNULL,
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


def start_store(stack, port, seconds=30):
    """A Mooncake master on `port`, which is returned, and one client that gives it memory."""
    ports = (f"--rpc_port={port}", f"--metrics_port={free_port()}")
    master = start_mooncake(
        stack, "mooncake_master", "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", *ports
    )
    wait_for(lambda: is_listening(port), seconds)
    memory = ("--host=127.0.0.1", f"--port={(own := free_port())}", "--global_segment_size=64MB")
    joining = (f"--master_server_address=127.0.0.1:{port}", "--metadata_server=P2PHANDSHAKE")
    start_mooncake(stack, "mooncake_client", *memory, *joining)
    wait_for(lambda: is_listening(own), seconds)
    return master


@pytest.mark.slow
@pytest.mark.skipif(not is_installed("mooncake"), reason="needs Mooncake: scripts/install-transports")
def test_a_mooncake_store_comes_late_outlives_a_worker_and_goes_away(tiny_model, tiny_reference):
    port, prompt = free_port(), random_prompt("mooncake", 10 * PAGE + 1)
    flags = (
        *SMALL_PAGES,
        "--hicache-storage-backend",
        "mooncake",
        "--hicache-storage-path",
        f"127.0.0.1:{port}",
    )
    with Cluster() as cluster, ExitStack() as stack:
        cluster.add_router()
        first = cluster.add_worker(tiny_model, "null", *flags, *PATIENT)
        cluster.wait_ready(1)
        assert ask(cluster, tiny_reference, prompt)[1] == 0
        wait_for(
            lambda: (
                "no Mooncake master answers" in (cluster.call("/status")[1]["workers"][0]["problem"] or "")
            )
        )

        master = start_store(stack, port)
        wait_for(lambda: cluster.counter(None, "storage_entries_written") == 10, 60)
        first.popen.kill()
        wait_for(lambda: not cluster.workers())
        cluster.add_worker(tiny_model, "null", *flags, "--tp-size", 2, "--kv-fetch-timeout", 3)
        cluster.wait_ready(1)
        assert ask(cluster, tiny_reference, prompt)[1] == 10 * PAGE

        flush(cluster)
        master.send_signal(signal.SIGSTOP)
        assert ask(cluster, tiny_reference, prompt)[1] == 0
        assert "cannot fetch from storage: it did not answer" in cluster.logs
        cluster.wait_clean()
