# The samples that logistic regression needs to get its error rate down to 10%.

studies:
  passage:
    kind: passage
    activation: linear
    loss: logistic
    target: step(z1)
    k: 1
    p: 1
    gamma: [1, 4]
    d: [32, 64, 128]
    start: random
    horizon_alpha: 40
    of: error_rate
    below: 0.1
