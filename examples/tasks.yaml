# The exponent of d for other tasks: inputs with a spectrum, a target of two fields, and logistic
# regression.

studies:
  two_bands:
    <<: &rate
      kind: rate
      gamma_eff: 1/4
      dt: [2^-14, 2^-12, 2^-10]
      records: 33
      seeds: 1024
    spectrum: [0.2, 1.8]
  # These two have sampled ODEs. At a smaller dt, SGD is too near such an ODE's own error.
  multi_index:
    <<: *rate
    activation: softplus
    target: z1 + z1*z2
    gamma_eff: 1/16
    dt: [2^-13, 2^-11, 2^-9]
  logistic:
    <<: *rate
    loss: logistic
    target: step(z1 + 0.3*zeta)
    k: 1
    noise: 0
    gamma_eff: 1
    dt: [2^-11, 2^-9, 2^-7]
