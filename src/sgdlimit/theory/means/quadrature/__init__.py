"""The mean of any of a graph's formulas over a fresh sample, by the compiled step itself.

An `integrand` says which draws are summed exactly and which are sampled. `points` has the samples,
in independent sets, and `sums` runs the kernel over them. `roughness` says whether a mean jitters
as the state moves. `rays` follows the integrand along some lines, and `pockets` into peaks that
no line hits. From those `unseen` finds what the points could have missed, and whether there is a
mean at all.
"""
