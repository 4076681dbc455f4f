"""The scheduler and page pool (pure), and the runner that executes their steps."""
