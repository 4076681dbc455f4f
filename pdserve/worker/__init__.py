"""The one loop that joins engine, hand-off and sockets."""
