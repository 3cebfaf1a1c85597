"""Solving the ODE, with an estimate of the solution's error."""
