"""The launcher of child processes, and the shared memory of a router's processes."""

import os
import signal
import subprocess
import sys

import psutil

from pdserve.common.system.children import PARENT_VARIABLE
from pdserve.common.system.memory import host_region
from pdserve.router.server.multiprocess.board import STATS, Board, Topic
from tests.support.cluster import has_gone, wait_for

CHILD = """
from pdserve.common.system.children import *
die_with_parent()
print(os.getpid(), flush=True)
signal.pause()
"""
PARENT = "from pdserve.common.system.children import *; spawn('sleeper').wait()"


def test_a_child_dies_when_its_parent_is_killed(tmp_path):
    (tmp_path / "sleeper.py").write_text(CHILD)
    with subprocess.Popen([sys.executable, "-c", PARENT], cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        assert child.ppid() == parent.pid
        parent.kill()
    wait_for(lambda: has_gone(child))


def test_a_child_dies_if_its_parent_exited_while_it_was_starting():
    env = os.environ | {PARENT_VARIABLE: str(os.getppid())}  # any process other than its parent
    assert subprocess.run([sys.executable, "-c", CHILD], env=env, timeout=60).returncode == -signal.SIGKILL


def test_shared_memory_works_in_condas_python(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    region, board = host_region(2, 8), Board(2)
    region.buffer[8:] = b"one page"
    assert os.pread(region.fd, 99, 0) == bytes(8) + b"one page"
    Board(2, 1, board.fd).heartbeat(True)
    assert board.heartbeats(1) == 1
    assert not os.get_inheritable(region.fd)


def test_the_queue_limit_counts_every_living_process():
    first = Board(2)
    second = Board(2, 1, first.fd)
    assert second.reserve("a", 9) == 0
    second.set_waiting("a", 3)
    assert (first.reserve("a", 1), second.reserve("a", 1), first.reserve("b", 1)) == (3, 1, 0)
    first.mark_exited(1)
    assert first.reserve("a", 3) == 0


def test_a_reader_never_sees_part_of_a_message_even_if_the_writer_is_killed():
    board = Board(2)
    reader = Topic(board, STATS, list[int])
    assert reader.read(1) == []
    write = f"""
from pdserve.router.server.multiprocess.board import *
topic = Topic(Board(2, 1, {board.fd}), STATS, list[int])
number = (topic.read(1) or [0])[0]
while number := number + 1:
    topic.publish([number] * (5000 + number % 7 * 1000))
"""
    latest = 0

    def check():
        message = reader.read(1) or [0] * 5000
        assert message == [message[0]] * (5000 + message[0] % 7 * 1000) and message[0] >= latest
        return message[0]

    for _ in range(3):  # each writer continues from the last one's message
        with subprocess.Popen([sys.executable, "-c", write], pass_fds=[board.fd]) as writer:
            try:
                goal = latest + 1000
                while latest < goal:
                    assert writer.poll() is None
                    latest = check()
            finally:
                writer.kill()
        latest = check()
