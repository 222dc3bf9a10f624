"""Random index faults, planted in kernels of plain NumPy that share no code with fpemu.

A fault is a wrong stride, a wrong offset or two swapped digits, in one tensor of a GEMM or of a
quantizer, and perhaps only in a region. `python -m index_faults 5000` runs the campaign.
"""
