# A learning rate c/α gives a risk that falls as 1/α, and c = 1 is best.

studies:
  annealing: {kind: annealing}
