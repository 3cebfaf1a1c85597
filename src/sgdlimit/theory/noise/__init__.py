"""The noise of SGD's steps, and the fluctuations about the ODE that it causes."""
