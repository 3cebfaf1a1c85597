# The exponent of d for each option of the algorithm, such as a batch, momentum or a schedule.

studies:
  batch: &rate
    kind: rate
    batch: 8
    gamma_eff: 1/4
    dt: [2^-14, 2^-12, 2^-10]
    records: 33
    seeds: 1024
  momentum: {<<: *rate, batch: 1, momentum: 0.9, dt: [2^-16, 2^-14, 2^-12]}
  schedule: {<<: *rate, batch: 1, schedule: 1/(1 + t)}
  spherical: {<<: *rate, batch: 1, spherical: true}
  sum: {<<: *rate, batch: 1, readout: sum}
  sqrt: {<<: *rate, batch: 1, readout: sqrt}
  together:
    <<: *rate
    batch: 2
    momentum: 0.5
    schedule: 1/(1 + t)
    spherical: true
    readout: sqrt
