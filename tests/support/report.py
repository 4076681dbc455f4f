"""`python -m tests.support.report` prints what it inherited. As `worker`, it also starts a child."""

import json
import os
import signal
import subprocess
import sys

import pdserve

seen = {
    "pid": os.getpid(),
    "parent": os.getppid(),
    "group": os.getpgrp(),
    "arguments": sys.argv[1:],
    "greeting": os.environ.get("GREETING"),
    "files": sorted(os.listdir("/proc/self/fd")),
    "network": os.readlink("/proc/self/ns/net"),
    "signals": [str(signal.getsignal(number)) for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)],
    "has_torch": "torch" in sys.modules,
}
if sys.argv[1:] == ["worker"]:
    pdserve.patched = True
    child = subprocess.run([sys.executable, "-m", "tests.support.report"], stdout=subprocess.PIPE)
    seen |= {"child": json.loads(child.stdout), "own_pid": os.getpid()}
print(json.dumps(seen | {"is_patched": hasattr(pdserve, "patched")}))
sys.exit(3)
