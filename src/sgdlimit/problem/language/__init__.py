"""The equations of a model's step, from their lines to the one graph that defines it."""
