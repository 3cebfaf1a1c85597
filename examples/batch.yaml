# The error against the batch size b, up to b = d. At still longer steps, the error of Euler's
# method takes over from that of the samples' noise.

studies:
  batch: {kind: batch}
