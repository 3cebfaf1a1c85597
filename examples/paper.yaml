# The experiments of Veiga et al. (arXiv 2202.00293) at p=8, k=4 and γ = 8·d^(-δ).
# The paper plots half of our risk. It takes about a quarter of an hour of CPU time.

replicate: 1

studies:
  paper_noise:
    <<: &paper {p: 8, k: 4, start: span, horizon: 1e4, spacing: log, records: 513, seeds: 16}
    kind: floors
    description: δ = 0. The published floors are those of the paper's Figure 3, doubled.
    d: 1000
    gamma: 8
    noise: [0, 1e-4, 1e-3, 1e-2]
    expected: {1e-3: 2.28e-4, 1e-4: 2.31e-5}

  # A lower floor takes longer to reach. Each horizon is one at which the ODE has stopped moving.
  paper_quarter: &quarter
    kind: floors
    description: δ = 1/4. The floor falls with d.
    p: 8
    k: 4
    start: span
    d: [30, 100, 300, 1000]
    gamma: 8*d^-1/4
    noise: [1e-3, 1e-2]
    horizon: 1e4
    record_every: 10
    seeds: 8
    keep: 1
  paper_quarter_1e-4: {<<: *quarter, noise: 1e-4, horizon: 2e4}

  paper_half: &half
    <<: *quarter
    description: δ = 1/2. The floor falls with d, and faster.
    gamma: 8*d^-1/2
    noise: 1e-2
  paper_half_1e-3: {<<: *half, noise: 1e-3, horizon: 2e4}
  paper_half_1e-4: {<<: *half, noise: 1e-4, horizon: 4e4}

  paper_variance:
    <<: *paper
    kind: sweep
    description: δ = -3/8. The variance term leads, and learning is poor.
    d: [1000, 2000, 3000, 4000]
    gamma: 8*d^3/8
    noise: 1e-3
