# Oja's rule on inputs with one spike. It keeps a part of the spike's direction only if the spike's
# variance is above half of the learning rate.

studies:
  oja_rate:
    kind: rate
    equations: &lines |
      shift = [sqrt(spike) * normal()]
      dw = gamma * h
      decay = gamma * h^2
    parameters: {spike: 2.25}
    p: 1
    k: 1
    gamma: 0.25
    records: 9
  oja:
    kind: sweep
    equations: *lines
    parameters: {spike: [0.1, 0.25, 0.5, 2.25]}
    observables: {alignment: "M[0,0]^2/Q[0,0]"}
    p: 1
    k: 1
    gamma: 0.5
    d: 10000
    horizon: 15
