"""The SGD engines: arrays in, arrays out. They know nothing of the ODE."""
