"""What is simulated: the model, the equations of its step, its state and its start."""
