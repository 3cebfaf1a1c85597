# Annealing the learning rate as c/α, where α is the number of samples over d. The risk then falls
# as 1/α, and c = 1 is best.

studies:
  annealing: {kind: annealing}
