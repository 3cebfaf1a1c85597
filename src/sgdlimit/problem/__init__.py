"""What is simulated: the model, the equations of its step, its state and its start.

`model.py` is the place to begin. `keys/` has its arguments, `language/` turns them into the graph
of a step, and `starts/` has the state at time 0. The engines and the theory both read that graph.
"""
