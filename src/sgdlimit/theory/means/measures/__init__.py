"""The methods by which `risk` takes the means of a model's measures.

`methods` chooses among them. `networks` has sums over pairs of units and the label's series,
`closed` has the closed forms of the three rules, and `sampled` has Sobol' points. Each takes the
`states`, and returns values with bounds on their errors.
"""
