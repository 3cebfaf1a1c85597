"""The ODE's right-hand side ψ, which is the mean of a step per unit of time."""
