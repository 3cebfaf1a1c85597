"""The ODE's fixed points and their stability.

Each file builds on the one before. `zeros.py` finds one state at which the drift vanishes,
`fixed_points.py` adds its eigenvalues, `portraits.py` searches for all the fixed points of a model,
and `branches.py` follows them as one of the model's keys changes.
"""
