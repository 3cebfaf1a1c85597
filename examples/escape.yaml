# The escape time of SGD up to d = 4000, and of the diffusion from there to d = 10¹⁵.

studies:
  escape_long:
    kind: escape
    d: [250, 1000, 4000]
    far_d: [1e9, 1e12, 1e15]
    seeds: auto
    first_seeds: 512
    diffusion_seeds: 768
