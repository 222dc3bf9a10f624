"""Thirty public reports of wrong FP4 and FP8 results, as a test set for the diagnosis.

    python -m reports tuned|held_out [-v]     in python/tests

These are model-made reconstructions of the reports, in NumPy on small random tensors, and their
right answers are model-labelled. None was compared with the output of the kernel that it stands
for. Where a thread leaves a size, a format or the contents of stray memory open, the case picks
one. Each was labelled before any diagnosis of it was seen.

Sorted by the SHA-256 of their addresses, the first 15 reports are in `tuned` and the rest in
`held_out`. The score of `held_out` says how the diagnosis does on new faults only for as long as
nobody works on the diagnosis with those cases in mind.
"""
