"""Vector arithmetic for numba: the lane types, special functions on them, and compilation."""
