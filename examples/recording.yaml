# The error is the largest distance at any step, whichever times are recorded. These studies make
# the same runs. The first records only their start and their end, and the second every step.

studies:
  two_records: &rate
    kind: rate
    gamma_eff: [1/64, 1/16, 1, 16, 64]
    dt: [2^-8, 2^-10, 2^-12]
    seeds: 512
    keep: 1
    records: 2
  every_step: {<<: *rate, records: 8193}
