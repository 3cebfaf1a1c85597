"""The limit of SGD as its steps become short: the ODE of the overlaps, and the noise around it.

Everything here takes arrays and returns arrays, and knows nothing of runs or of storage.
"""
