# The rate for 8 and 16 students, in about an hour on 64 cores. Check with 'sgdlimit plan' first.

studies:
  rate_large:
    kind: rate
    description: The rate at the paper's widths, to δt = 2^-22.
    p: [8, 16]
    k: 4
    gamma_eff: {from: 1/256, to: 256, factor: 4}
    dt: {from: 2^-22, to: 2^-10, factor: 4}
    seeds: 8192

cluster:
  job_cpu_hours: 16   # With --profile slurm: four jobs of 16 cores.
