# Saad and Solla's graded teachers, which have unequal lengths. There are three of them, and the
# learning rate is η = 0.03.

studies:
  graded: {kind: graded, k: 3, eta: 0.03, horizon_alpha: 12000}
