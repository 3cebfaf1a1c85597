"""Means over one fresh sample: of a step, of the risk and of any other measure."""
