"""The methods by which `risk.py` takes the means of a model's measures.

`methods.py` chooses among three files. `networks.py` has sums over pairs of units and the series of
the label, `closed.py` has closed forms, and `sampled.py` has means over Sobol' points. Each takes
the states as `states.py` holds them, and returns values with bounds on their errors.
"""
