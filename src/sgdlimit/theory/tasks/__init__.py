"""The risk and other measures, for any target and any loss.

`terms` splits a label into a sum. `label` has its Gaussian averages, some from an `expansion`.
`sampled` is the last resort. It shares its `points` with the drift.
"""
