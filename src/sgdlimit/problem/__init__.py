"""What is simulated: the model, the equations of its step, its state and its start.

`model.py` is the place to begin. `keys/` has its arguments, and `starts/` has the state at time 0.
`language/` turns the arguments into equations, and joins those into the *graph* of one SGD step,
which the engines and the theory both read.
"""
