"""A model's ODE and its measures as SymPy expressions, which is what `sl.derive` returns.

1. `rates.py` writes each entry's rate, and each measure, as an integrand in one sample.
2. `expansion.py` multiplies those out. The rules of `theory/means/closed_forms` then write their
   means in *moments*, each of which is the mean of one product.
3. `means.py` turns the result into SymPy. It takes each moment's formula from `moments.py`, the
   functions that SymPy lacks from `special.py`, the symbols from `conversion.py`, and exact numbers
   from `numbers.py`.
4. `ode.py` holds all of the expressions as a mapping, and `latex/` typesets them.

SymPy is slow to import, so the rest of the package imports those files that need it only on use.
"""
