# The samples to weak recovery, for the Hermite polynomials of degree 1, 2 and 3.

studies:
  information_exponent: {kind: information_exponent}
