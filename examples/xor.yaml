# The XOR mixture: four clusters, at plus and minus each teacher, whose label says which teacher
# it is. A linear network stays at chance, and a small relu network learns it.

studies:
  xor_rate:
    kind: rate
    equations: &lines |
      c = bernoulli(0.5)
      s = 2 * bernoulli(0.5) - 1
      shift = [s * c, s * (1 - c)]
      scale = 0.5
      y0 = 2 * c - 1
      mistakes = step(-y0 * f)
    measures: [mistakes]
    gamma: 1
    records: 9
  xor:
    kind: sweep
    equations: *lines
    measures: [mistakes]
    activation: [linear, relu]
    start: {Q: [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]],
            M: [[0.2, 0.1], [-0.2, 0], [0.1, 0.2], [0, -0.2]], a: [1, 1, -1, -1]}
    readout: sum
    gamma: 0.5
    weight_decay: 0.05
    d: 2000
    horizon: 10
