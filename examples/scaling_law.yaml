# SGD on a power law in 10⁹ dimensions. Each pair is [a, b].

studies:
  scaling_law:
    kind: scaling_law
    exponents: [[1.5, 1.25], [2, 1.5], [2.5, 2]]
    d: 1e9
