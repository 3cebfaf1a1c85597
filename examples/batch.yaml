# The error at batches up to b = d, and where Euler's term takes over.

studies:
  batch: {kind: batch}
