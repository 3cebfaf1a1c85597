"""Formulas such as `x^2 - 1`. They are data, and are never run as Python.

`syntax` reads text into a tree, `arrays` and `lanes` compute a tree, and `text` writes it again.
"""
