"""A model's ODE and its measures as SymPy expressions, which is what `sl.derive` returns.

`rates` writes each entry's rate, and each measure, as an integrand in one sample. `expansion`
multiplies those out, and the rules of `theory/means/closed_forms` sort their means into *moments*,
each of which is the mean of one product. `means` turns the result into SymPy, with the formulas of
`moments`, the functions of `special`, and the symbols and exact `numbers` of `conversion`. `ode`
holds it all as a mapping. Nothing else in the package imports this folder until it is needed.
"""
