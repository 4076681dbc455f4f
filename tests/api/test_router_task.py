"""The router's main task outlives a lack of descriptors, and takes the process with it if it does fail."""

import subprocess
import sys

from tests.support.cluster import free_port

# Each script runs the real command, with something done at the start of every tick.
ROUTER = """
import os, resource, sys
from pdserve.cli.main import main
from pdserve.common.peers import WorkerInfo
from pdserve.router.server.service import Router

ticks, tick = [], Router.tick

def hooked(self):
    ticks.append(None)
    before_tick(self, len(ticks))
    tick(self)

Router.tick = hooked
"""
WORKER_JOINS_AT_THE_LIMIT = """
held = []

def before_tick(router, number):
    if number == 5:
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        try:
            while True:
                held.append(os.dup(2))
        except OSError:
            pass
    if number >= 5:  # one more descriptor for each try, so that every step of opening a session fails once
        router._directory.renew(WorkerInfo("w", "127.0.0.1:%d", "decode", 1, "", {}, 64, 16, 4, 4))
        for version in router.fleet.versions:
            version.driver._connect_at = 0
        os.close(held.pop())
    if router.workers:
        os._exit(0)
"""
TICK_FAILS = """
def before_tick(router, number):
    if number == 5:
        global left_open
        left_open = router._context.socket(0)
        raise RuntimeError("a fault")
"""


def run_router(script):
    command = [sys.executable, "-c", f"{ROUTER}{script}\nmain()", "router", "--port", "0"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60)
    return done.returncode, done.stdout


def test_a_worker_that_joins_at_the_file_limit_is_tried_again():
    status, log = run_router(WORKER_JOINS_AT_THE_LIMIT % free_port())
    assert status == 0 and "cannot open a session with worker w" in log, log


def test_a_main_task_that_fails_is_logged_and_ends_the_process():
    status, log = run_router(TICK_FAILS)
    assert status == 1 and "main task has failed" in log and "a fault" in log, log
