"""A cluster in virtual time, and the planner that searches with it."""
