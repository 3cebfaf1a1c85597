# Using each sample twice: the gradient is taken after a trial step on the same sample. Vanilla SGD,
# which has rho = 0, cannot find a cubic teacher in a multiple of d samples. With the trial step, it
# can.

studies:
  twice_rate:
    kind: rate
    equations: |
      h2 = h - 0.8 * xx * grad(loss, h)
      dw = -gamma * grad((y - mean(sigma(h2)))^2 / 2, h2)
    gamma: 2
  twice:
    kind: sweep
    equations: |
      h2 = h - rho * xx * grad(loss, h)
      dw = -gamma * grad(-y * mean(sigma(h2)), h2)
    parameters: {rho: [0, 0.3, 1]}
    target: hermite(3, z1)
    loss: correlation
    spherical: true
    p: 1
    k: 1
    gamma: 0.02
    start: {Q: 1, M: 0}
    observables: {overlap: "abs(M[0,0])"}
    d: 4000
    horizon: 4
