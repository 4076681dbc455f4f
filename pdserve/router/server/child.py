"""The entry point of a router process that another process has started."""

import sys

import msgspec

from pdserve.router.server.processes import Orders
from pdserve.router.server.serve import serve_child

if __name__ == "__main__":
    serve_child(msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders))
