# Dropout, which keeps each student in a sample with some probability. With very noisy labels, that
# lowers the floor.

studies:
  dropout_rate:
    kind: rate
    equations: |
      mask = bernoulli(keep * ones(p))
      f = mean(mask * sigma(h))
      risk = (y0 - keep * mean(sigma(h)))^2
    parameters: {keep: 0.7}
    p: 3
    gamma: 1.5
  dropout:
    kind: sweep
    equations: |
      mask = bernoulli(keep * ones(p))
      f = sum(mask * sigma(h))
      risk = (y0 - keep * sum(sigma(h)))^2
    parameters: {keep: [0.4, 0.7, 1]}
    p: 4
    k: 1
    gamma: 1
    noise: 0.5
    d: 2000
    horizon: 5
