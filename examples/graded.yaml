# Saad and Solla's graded teacher: K = 3 and η = 0.03, with time as α.

studies:
  graded: {kind: graded, k: 3, eta: 0.03, horizon_alpha: 12000}
