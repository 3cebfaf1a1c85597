"""A narrow feature of a σ in Python is found, against a quadrature that is told where it is."""

import itertools
import math

import numpy as np
import pytest
from scipy.integrate import quad

import sgdlimit as sl

BUMP = """
import math
def place():
    return {place}
def sigma(x):
    return math.tanh(x) + {height}*math.exp(-((x - place())/{width})**2)
def derivative(x):
    u = (x - place())/{width}
    return 1 - math.tanh(x)**2 - 2*u/{width}*{height}*math.exp(-u*u)
"""


@pytest.mark.filterwarnings("ignore:the numerical error")
@pytest.mark.parametrize(
    ("place", "width", "height"),
    [
        ("math.sqrt(0.11)", 1e-4, 1e-2),
        ("-math.log(2.2)", 3e-6, 2e-4),
        ("0.7123", 1e-7, 1e-4),  # Only the number in the code shows this one.
    ],
)
def test_the_drift_covers_a_narrow_bump(place, width, height):
    source, code = BUMP.format(place=place, width=width, height=height), {}
    exec(source, code)
    sigma, slope, centre = code["sigma"], code["derivative"], code["place"]()

    def mean(function):
        edges = [-9, *(centre + width * np.array([-8, 0, 8])), 9]
        pieces = (
            quad(lambda x: function(x) * math.exp(-x * x / 2), low, high, epsabs=1e-10)[0]
            for low, high in itertools.pairwise(edges)
        )
        return sum(pieces) / math.sqrt(2 * math.pi)

    # The student's field is independent of that of the teacher, whose activation is linear.
    learning = -2 * mean(lambda x: sigma(x) * slope(x) * x)
    variance = mean(lambda x: (1 + sigma(x) ** 2) * slope(x) ** 2)
    activation = sl.Activation.from_source(source)
    model = sl.Model(p=1, k=1, gamma=1, activation=activation, teacher_activation="linear")
    drift = sl.drift(model, sl.Overlaps([[1.0]], [[0.0]], [[1.0]]))
    assert abs(drift.Q.item() - learning - variance) <= drift.quadrature_error
