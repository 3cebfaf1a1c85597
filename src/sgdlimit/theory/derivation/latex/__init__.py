"""The derived ODE as a person would write it: with sums over units, and repeated parts named.

1. `integrands` expands each rate into products, in which each unit's activation stays whole.
2. `folding` writes the entries of an array as one formula, with sums over the units that are alike.
   `orbits` finds those sums, and `indices` has the indexed symbols.
3. `moments` takes each product's mean, and names it if it is long, as I₂, I₃ and I₄.
4. `system` collects the equations, and `naming` names their other long parts. Up to here, all is
   SymPy's expressions, which the tests multiply out and hold against the ODE's entries. For a small
   model, `system` may instead list those entries, once `tidying` has simplified them.
5. `printer` writes an expression in LaTeX, `lines` breaks it to a page's width, and `layout` adds
   the words.
"""
