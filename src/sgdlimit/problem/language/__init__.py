"""The equations of a model's step, from their lines to the one graph that defines it.

`equations` gives the lines that a model's keys stand for, and lays the user's own lines over them.
`expansion` writes each line in terms of the inputs, with `grad` worked out, and `graph` holds the
result. `validation` and `ambiguity` refuse lines that make no model, or two. `inputs` and `probes`
supply values at which to evaluate a graph, and `listing` prints its lines.
"""
