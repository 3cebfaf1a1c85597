# yaml-language-server: $schema=workflow/schemas/config.schema.json
# The theorem's rate, and seven studies of what follows from it. `make run` runs them in this order.

studies:
  rate:
    kind: rate
    description: The theorem's exponents of d and of the effective learning rate.
    p: 4
    k: 2
    noise: 0.01
    gamma_eff: [1/256, 1/64, 1/16, 1/8, 1/4, 1/2, 1, 2, 4, 8, 16, 64, 256]
    dt: {from: 2^-16, to: 2^-6, factor: 4}
    horizon: 2
    seeds: auto

  width:
    kind: width
    description: The error's growth with the student's width, and width as a learning rate.
    p: {from: 2, to: 256, factor: 2}
    gamma_eff: 1
    equal_gamma_up_to: 32
    seeds: auto
    first_seeds: 32

  regimes:
    kind: regimes
    description: SGD against the full ODE and its two limits.
    seeds: auto

  plateau:
    kind: plateau
    description: The risk floor is proportional to the learning rate times the noise.
    seeds: auto

  phase_diagram:
    kind: phase_diagram
    description: What happens as d grows, for γ ∝ d^(−δ) and p ∝ d^κ.
    seeds: auto
    long_seeds: 16

  sample_complexity:
    kind: sample_complexity
    description: The samples needed to reach a target risk, and the best learning rate for it.
    seeds: auto
    first_seeds: 24

  fluctuations:
    kind: fluctuations
    description: The error's size and law, predicted with no free parameter.
    seeds: auto
    first_seeds: 1024

  escape:
    kind: escape
    description: From a random start, the time on the symmetric plateau grows with d.
    d: [250, 16000]
    seeds: auto
    first_seeds: 192
    diffusion_seeds: 512
    error_seeds: 48
