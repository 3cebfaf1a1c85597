# yaml-language-server: $schema=workflow/schemas/config.schema.json
# The studies that `make run` runs. docs/configuration.md lists every key and its default.

studies:
  rate:
    kind: rate
    description: The theorem's exponents of d and of the effective learning rate.
    p: 4
    k: 2
    noise: 0.01
    gamma_eff: [1/256, 1/64, 1/16, 1, 16, 64, 256]
    dt: {from: 2^-18, to: 2^-8, factor: 4}
    horizon: 2
    seeds: 256

  overview:
    kind: sweep
    description: SGD closes in on the ODE as d grows.
    d: [64, 256, 4096]
    p: 4
    gamma: [1, 4]
    k: 2
    noise: 0.01
    horizon: 40
    seeds: 32
