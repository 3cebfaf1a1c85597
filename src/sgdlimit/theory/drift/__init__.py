"""The *drift* ψ: the ODE's right-hand side, which is the mean of a step of SGD per unit of time.

`psi.py` computes it on the flat states of `entries.py`, and `flows.py` on fewer unknowns for wide
students. The other files give its error, its derivative, its values at many states at once, and the
places where it changes abruptly.
"""
