"""The ODE's fixed points and their stability."""
