# The time to leave the saddle of phase retrieval on the sphere.

studies:
  phase_retrieval:
    kind: phase_retrieval
    p: [1, 2, 8]
    seeds: auto
    budget_minutes: 20
    replicate: 1
