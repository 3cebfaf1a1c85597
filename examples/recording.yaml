# The theorem's maximum is over every step, and ours over the recorded times. These studies watch
# the same runs ever more closely; the last records every step.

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
