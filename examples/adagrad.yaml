# AdaGrad-Norm, which divides each step by the root of the sum of the squared gradients so far. A
# linear student's vanilla SGD diverges at a learning rate above 2, and AdaGrad-Norm does not.

studies:
  adagrad_rate:
    kind: rate
    equations: &lines |
      G(0) = 0.25
      u = grad(loss, h)
      dw = -eta * u / sqrt(G)
      dG = sum(u^2) * xx
    parameters: {eta: 1}
    gamma: 1
  adagrad:
    kind: sweep
    equations: *lines
    parameters: {eta: [0.25, 1, 4, 16]}
    activation: linear
    p: 1
    k: 1
    gamma: 1
    noise: 0.01
    d: 4000
    horizon: 20
    records: 201
