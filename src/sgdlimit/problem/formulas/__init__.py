"""Formulas such as `x^2 - 1`. They are data, and are never run as Python.

`syntax` reads text into a `tree`, and `text` and `latex` write it again.
`derivatives` differentiates it. `arrays` and `matrices` compute it in NumPy, and `in_kernels` does
so in compiled code.
"""
