# The error's growth up to p = 4096. The ODE stays cheap and exact, because the fixed start has
# only k kinds of student. With keep: 0, nothing of the size of Q is stored. On 2 cores, it takes
# up to half an hour.

studies:
  wide:
    kind: width
    p: {from: 4, to: 4096, factor: 4}
    k: 4
    dt: 1/4200
    records: 9
    seeds: 16
    keep: 0
