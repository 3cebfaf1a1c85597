# The exponent of d to ±0.0005. That is close enough to show the two small effects that move it from
# -1/2: finite steps lower a run's error, and its checks miss under 1% of it.

studies:
  precise:
    kind: rate
    gamma_eff: 1
    dt: [2^-15, 2^-9]
    records: 9
    seeds: 200_000
