# The samples that a student needs to begin to find its teacher. The teacher is the Hermite
# polynomial of degree 1, 2 or 3.

studies:
  information_exponent: {kind: information_exponent}
