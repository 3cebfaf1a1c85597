"""What is simulated: the model, the parts of its step, its state and its start."""
