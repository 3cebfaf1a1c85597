"""Functions for a part's step. Each works on NumPy's arrays, and in kernels on numbers and lanes.

These are their definitions for NumPy. `lanes` has those for the CPU's kernels, and
`engines/cuda/scalars.py` those for the GPU's.
"""

from typing import Any, TypeAlias

import numpy as np

Value: TypeAlias = Any


def fma(x: Value, y: Value, z: Value) -> Value:
    """x·y + z, in one rounding where the processor can."""
    return x * y + z


def where(condition: Value, x: Value, y: Value) -> Value:
    return np.where(condition, x, y)


def absolute(x: Value) -> Value:
    return np.abs(x)


def square_root(x: Value) -> Value:
    return np.sqrt(x)


def exponential(x: Value) -> Value:
    return np.exp(x)
