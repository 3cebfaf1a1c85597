# How fast the gradient flow of a wide student approaches its limit for infinite width.

studies:
  mean_field: {kind: mean_field}
