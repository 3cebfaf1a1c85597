"""Means over one sample in closed form, for polynomial, erf, relu and sign units and their like.

A *linear form* is a sum of the sample's normals, such as h[0] + b[0]. `expansion` writes a formula
as a sum of `terms`, each a product of powers, signs and erfs of such forms. `moments` sums over the
discrete draws, and sorts each term's `factors` into independent groups. The mean of one group is a
*moment*, which the three `rules` give from the means and covariances of its forms.

`evaluation` computes these means at many states on a `tape`, with `vectors` for the moments that
must hold at singular overlaps. `theory/derivation/` prints the same means.
"""
