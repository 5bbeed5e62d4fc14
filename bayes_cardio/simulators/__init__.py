"""Simulators: their outputs, the runner, worker processes and checkpoints."""
