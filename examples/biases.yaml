# Trained biases, from a file of equations. With the rate 0 they stay as they start, and the
# students cannot match their teachers.

studies:
  biases_rate:
    kind: rate
    <<: &model {p: 3, k: 2, gamma: 1.5, equations: biases.txt}
    parameters: {rate: 1.5}
  biases:
    kind: sweep
    <<: *model
    parameters: {rate: [0, 0.15, 1.5]}
    d: 2000
    horizon: 40
