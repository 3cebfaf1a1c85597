# The error's growth up to p = 1024. The ODE stays cheap and exact, because the fixed start has
# only k kinds of student.

studies:
  wide:
    kind: width
    p: {from: 4, to: 1024, factor: 4}
    k: 4
    dt: 2^-11
    records: 9
    seeds: 16
