"""The mean of any of a graph's formulas over a fresh sample, by the compiled step itself.

An `integrand` says which draws are summed exactly and which are sampled. `points` has the samples,
in independent sets, and `sums` runs the kernel over them.
"""
