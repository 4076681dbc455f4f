"""Runs a pdserve command whose KV writes report success and move nothing."""

from pdserve.transfer.io.send_queues import SendQueues
from pdserve.transfer.transport import WriteResult


def write_nothing(lanes, peer_id, peer, ticket, spans, done):
    done(WriteResult())


if __name__ == "__main__":
    from pdserve.cli.main import main

    SendQueues.write = write_nothing
    main()
