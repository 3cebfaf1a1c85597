# How the error depends on the number of recorded times. The theorem's maximum is over every step,
# so these studies watch the same runs ever more closely, and the last records them all.

studies:
  records_17: &rate
    kind: rate
    gamma_eff: [1/64, 1/16, 1, 16, 64]
    dt: [2^-8, 2^-10, 2^-12]
    seeds: 512
    keep: 1
    records: 17
  records_65: {<<: *rate, records: 65}
  records_513: {<<: *rate, records: 513}
  every_step: {<<: *rate, records: 8193}
