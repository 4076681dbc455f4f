"""The scheduler (pure), and the runner that executes its steps."""
