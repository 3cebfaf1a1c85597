"""Gaussian averages with a target, for its risk and its other measures.

`terms` splits a label into a sum. `label` has its averages, some from an `expansion`.
"""
