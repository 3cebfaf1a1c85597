"""The limit as δt → 0: the drift, the risk and the ODE. Arrays in, arrays out."""
