"""What to send and when. The load generator and the simulator replay the same objects."""
