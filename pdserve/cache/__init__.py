"""Which tokens have KV in which pages. Bookkeeping only: no tensors, sockets or clocks."""
