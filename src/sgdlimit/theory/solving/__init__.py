"""Solving the ODE, with an estimate of the solution's error.

`solver.py` is the way in. It reads the states off the steps of `trajectory.py`, which are SciPy's
in `integrators.py`. Where the drift changes abruptly with the state, `events.py` keeps a step from
passing over that, and `sliding.py` follows a jump that holds the solution. `refinement.py` adds
points to a sampled drift, and `paths.py` keeps a solution for every time.
"""
