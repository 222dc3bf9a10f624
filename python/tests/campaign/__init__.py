"""Honest, lossy and faulty kernels on data as people have it, and how fpemu judges each.

    python -m campaign CASES [--first SEED] [--model]     in python/tests

The kernels are NumPy. Only the matrix units among them come from fpemu, whose bits are tested
against hardware, and they run on a rearranged K, so that the search does not simply find them.
"""
