"""Formulas such as `x^2 - 1`. They are data, and are never run as Python.

`tree` defines a formula, and every other file is one kind of pass over it.

- Syntax: `syntax` parses one formula, and `lines` a text of equations.
- Algebra: `algebra` builds and factors formulas, and `overflow` rewrites those that can overflow.
- Calculus: `derivatives` differentiates. `singularities` says where each operation jumps or bends,
  and `feature_points` searches a formula in one variable for such places.
- Evaluation in NumPy: `arrays` for numbers and vectors, and `matrices` for observables.
- Lowering: `lowering` computes formulas inside a compiled kernel.
- Printing: `printing` gives text and LaTeX.
"""
