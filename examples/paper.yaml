# The experiments of Veiga et al. (arXiv 2202.00293) at p=8, k=4 and γ = 8·d^(-δ).
# The paper plots half of our risk. docs/results.md sets our numbers beside its own.
#
#   snakemake --cores all --configfile examples/paper.yaml

studies:
  paper_noise:
    <<: &paper {p: 8, k: 4, start: span, horizon: 1e4, spacing: log, records: 513, seeds: 16}
    kind: floors
    description: δ = 0. The published floors are those of the paper's Figure 3, doubled.
    d: 1000
    gamma: 8
    noise: [0, 1e-4, 1e-3, 1e-2]
    expected: {1e-3: 2.28e-4, 1e-4: 2.31e-5}

  paper_quarter:
    <<: *paper
    kind: floors
    description: δ = 1/4. The floor falls with d.
    d: [30, 100, 300, 1000]
    gamma: 8*d^-1/4
    noise: [1e-4, 1e-3, 1e-2]

  paper_half:
    <<: *paper
    kind: floors
    description: δ = 1/2. The floor falls with d, and faster.
    d: [30, 100, 300, 1000]
    gamma: 8*d^-1/2
    noise: [1e-4, 1e-3, 1e-2]

  paper_variance:
    <<: *paper
    kind: sweep
    description: δ = -3/8. The variance term leads, and learning is poor.
    d: [1000, 2000, 3000, 4000]
    gamma: 8*d^3/8
    noise: 1e-3
