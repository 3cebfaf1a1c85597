import numpy as np

import sgdlimit as sl
from sgdlimit.problem.state import Layout
from sgdlimit.runs import errors
from sgdlimit.runs.case import Case
from sgdlimit.runs.measurements import Measurements


def test_a_diverged_run_has_an_infinite_error():
    distances = np.array([[0.1, 0.3], [0.1, np.nan]])
    assert errors.error([distances, distances / 2]).tolist() == [0.3, np.inf]


def test_a_run_that_comes_back_has_still_diverged():
    model = sl.Model(p=1, k=1, gamma=1)
    case = Case(model=model, start=sl.Start("fixed"), d=9, steps=(0, 1, 2, 3), odes=())
    measurements = Measurements(case, [0, 1], True, Layout(1, 1), {})
    states = np.ones((2, 4, 2))
    states[0, 1, 0] = 1e9
    measurements.add_states(states[:, :3])
    measurements.add_states(states[:, 3:])
    lost = np.isinf(measurements.results["runs/risk"])
    assert lost.tolist() == [[False, True, True, True], [False] * 4]
