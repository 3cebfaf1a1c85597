"""An activation of one's own, for a config's `activation: softsign.py`."""

import math


def sigma(x):
    return x / math.sqrt(1 + x * x)


def derivative(x):
    return (1 + x * x) ** -1.5
