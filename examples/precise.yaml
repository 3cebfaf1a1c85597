# The exponent of d to ±0.0005. That is close enough to show two small effects that move it from
# -1/2. Finite steps lower a run's error, and the times at which a run is checked miss under 1% of
# it.

studies:
  precise:
    kind: rate
    gamma_eff: 1
    dt: [2^-15, 2^-9]
    records: 9
    seeds: 200_000
