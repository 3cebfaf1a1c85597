"""The mean of any of a model's formulas over a fresh sample, by running the compiled formulas.

An `integrand` says which draws are summed exactly and which are sampled. `points` has the samples,
in independent scrambles, and `sums` runs the kernel over them. `roughness` says whether a mean
jitters as the state moves. `rays` follows the integrand along some straight paths, and `peaks`
follows it into narrow peaks that no path hits. From those two, `surveys` finds what the points
could have missed, and whether there is a mean at all.
"""
