"""Means over one fresh sample: of an SGD step, which give the ODE, and of the risk and its like.

`step_means` and `risk` are the two ways in. Each asks `recognition` whether the model's equations
have a structure for which `averages/` has a closed form or a series. If they have none,
`quadrature/` evaluates the equations themselves at the points of `sobol`.
"""
