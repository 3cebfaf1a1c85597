"""Means over one fresh sample: of a step, which give the ODE, and of the risk and other measures.

`step_means` and `risk` are the two ways in. Each asks `recognition` whether the model's graph has a
structure for which `averages/` has a closed form or a series. If it has none, `quadrature/` runs
the graph itself on the points of `sobol`.
"""
