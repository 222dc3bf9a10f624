"""Runs the same kernels on a card and in the simulator, and compares their bits."""
