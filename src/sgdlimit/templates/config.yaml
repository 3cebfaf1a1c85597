# Each study's results go to results/<its name>/, and results/report.html shows them all.
# `sgdlimit plan` says what this will cost, and `sgdlimit run` runs it.

studies:
  first:
    kind: sweep           # Every combination of the values below, drawn over the ODE.
    d: [16, 256, 1024]    # Input dimension. A range: {from: 256, to: 1e5, factor: 4}
    p: 4                  # Student units.
    k: 2                  # Teacher units.
    gamma: [1, 4]         # Learning rate. Or gamma_eff (gamma/p), or a power of d: 8*d^-1/2
    noise: 1e-3           # Variance of the noise on the labels.
    horizon: 10           # In the ODE's time.
    seeds: 32

  rate:
    kind: rate            # Fits the error's exponents, and judges them.
    gamma_eff: [1/64, 1/16, 1, 16, 256]
    dt: {from: 2^-12, to: 2^-8, factor: 4}    # The time of one step; d follows from it.
    seeds: 3072           # Or auto, which adds seeds until the claims are decided.
