# The exponent of d to ±0.0005. The longest step still gives a run 1024 of them, and the records
# fall on the same times at every d, so that neither biases the fit.

studies:
  precise:
    kind: rate
    gamma_eff: 1
    dt: [2^-15, 2^-9]
    records: 9
    seeds: 200_000
