"""Means over one sample in closed form, for polynomial, erf, relu and sign units and their like.

A *linear form* is a sum of the sample's normal variables and a constant, such as h[0] + b[0]. A
mean is found in four steps.

1. `expansion.py` writes a formula as a sum of *terms*. Each term is a product of *factors*, which
   are powers, signs and erfs of linear forms. `terms.py` and `factors.py` hold those, and
   `spellings.py` first rewrites other ways to say the same.
2. `moments.py` sums over the discrete draws, and sorts each term's factors into independent groups.
   The mean of one group is a *moment*.
3. `rules.py` has the three *rules* that give a moment from the means and covariances of its forms.
   They *reach* a formula if they give its mean.
4. `evaluation.py` computes the results at many states, on a *tape* from `tape.py`. `vectors.py`
   keeps the moments with signs right where the overlaps are singular.

`theory/derivation/` prints the same means.
"""
