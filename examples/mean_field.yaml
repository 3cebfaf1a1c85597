# How fast the gradient flow of a wide student nears its mean field.

studies:
  mean_field: {kind: mean_field}
