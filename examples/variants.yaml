# The exponent of d for other activations, a trained second layer, weight decay and other inputs.

studies:
  linear: &rate
    kind: rate
    activation: linear
    gamma_eff: 1/4
    dt: [2^-14, 2^-12, 2^-10, 2^-8]
    records: 33
    seeds: 512
  relu: {<<: *rate, activation: relu}
  tanh: {<<: *rate, activation: tanh}
  own: {<<: *rate, activation: softsign.py}
  mismatched: {<<: *rate, activation: erf, teacher_activation: relu}
  perceptron: {<<: *rate, activation: erf, teacher_activation: sign}
  leaky: {<<: *rate, activation: "max(x, 0.2*x)"}

  # Polynomials need a smaller learning rate, and move faster.
  square: &polynomial
    <<: *rate
    activation: square
    gamma_eff: 1/64
    dt: [2^-16, 2^-14, 2^-12]
    horizon: 0.5
    seeds: 1024
  hermite3: {<<: *polynomial, activation: hermite3, dt: [2^-23, 2^-21, 2^-19], horizon: 0.05}

  second_layer: {<<: *rate, activation: erf, gamma_second: 1, teacher_second: [1.5, -0.7]}
  weight_decay: {<<: *rate, activation: erf, weight_decay: 0.05}

  rademacher: &inputs {<<: *rate, activation: erf, inputs: rademacher, dt: [2^-13, 2^-11, 2^-9]}
  uniform: {<<: *inputs, inputs: uniform}
