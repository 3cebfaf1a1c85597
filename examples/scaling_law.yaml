# SGD on inputs with a power-law spectrum in 10⁹ dimensions. Each pair [a, b] of exponents gives a
# risk that falls as samples^(-(a - 1)/b).

studies:
  scaling_law:
    kind: scaling_law
    exponents: [[1.5, 1.25], [2, 1.5], [2.5, 2]]
    d: 1e9
