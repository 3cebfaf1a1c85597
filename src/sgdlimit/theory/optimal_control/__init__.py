"""The schedules that make a measure, such as the risk, least at the end of the ODE's solution.

A schedule is a *table*: a factor on the learning rate, or a parameter of the model's lines, with
one value in each of some *stages* of time. `objective.py` makes the measure a function of those
values, `sensitivities.py` gives its gradient, and `optimal_schedules.py` searches for its minimum.
"""
