"""The entry point of a router process that another process has started."""

import sys

import msgspec

from pdserve.common.system.children import die_with_parent
from pdserve.router.server.multiprocess.supervisor import PARENT_EXITED, ProcessSpec
from pdserve.router.server.serve import serve_child

if __name__ == "__main__":
    die_with_parent(PARENT_EXITED)
    serve_child(msgspec.json.decode(sys.stdin.buffer.read(), type=ProcessSpec))
