"""A run's error is its largest distance from the ODE at any step, whatever is recorded."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.engines.chain import Chain
from sgdlimit.engines.protocol import Setup
from sgdlimit.engines.stops import CHECK, RECORD, Stops
from sgdlimit.theory.solving.paths import Places

from helpers import assert_mean

NOISY = {"p": 1, "k": 1, "gamma": 0.5, "noise": 0.01}
WIDER = {"p": 4, "k": 2, "gamma": 4, "noise": 0.01}
PULSE = "0.05 + step(alpha - 1)*step(1.2 - alpha)"


def at_every_step(model, start, horizon, **options):
    """From the records alone."""
    dt = model.dt(options["d"])
    runs = sl.compare(model, start, t=np.arange(round(horizon / dt) + 1) * dt, **options)
    gaps = [abs(runs[x] - runs[f"{x}_ode"]).values.max(axis=(1, 2, 3)) for x in "QM"]
    return np.maximum(*gaps)


@pytest.mark.parametrize(
    ("keys", "start", "horizon", "options"),
    [
        (NOISY, "fixed", 2, {"d": 512, "seeds": 256}),
        (NOISY, "fixed", 200, {"d": 128, "seeds": 32}),
        (NOISY | {"activation": "linear", "noise": 0}, "fixed", 50, {"d": 512, "seeds": 32}),
        (NOISY | {"schedule": PULSE, "noise": 1}, "fixed", 1, {"d": 2000, "seeds": 64}),
        (WIDER, "span", 2, {"d": 2000, "seeds": 64}),
        (WIDER, "random", 2, {"d": 2000, "seeds": 32}),
        (WIDER | {"batch": 2, "spectrum": [0.5, 1.5]}, "fixed", 1, {"d": 2000, "seeds": 64}),
        (WIDER, "fixed", 1, {"d": 1000, "seeds": 32, "engine": "weights"}),
        (WIDER, "fixed", 1, {"d": 1000, "seeds": 32, "engine": "blocks"}),
    ],
)
def test_one_record_gives_the_error_of_every_step(keys, start, horizon, options):
    model = sl.Model(**keys)
    found = sl.compare(model, start, t=[horizon], **options).error.values
    exact = at_every_step(model, start, horizon, **options)
    assert (found <= exact * (1 + 1e-6)).all()
    assert found.mean() > 0.99 * exact.mean()


# The chain finds Q in tiles. These sizes leave some rows over, for each size of tile.
@pytest.mark.parametrize(("p", "k", "keys"), [(7, 2, {}), (15, 5, {}), (3, 2, {"momentum": 0.5})])
def test_a_check_compares_every_entry_with_its_own_reference(p, k, keys):
    rng = np.random.default_rng(p)
    rows = rng.standard_normal((p + k, 40)) / 6
    students, teachers = rows[:p], rows[p:]
    start = sl.Overlaps(students @ students.T, students @ teachers.T, teachers @ teachers.T)
    setup = Setup(sl.Model(p=p, k=k, gamma=1, **keys), 40, ["run"], [start], {}, is_checked=True)
    # Each check is at the start, against the true entries, shuffled, of which one is off by 1.
    entries = np.append(start.Q, start.M)
    order, kind = rng.permutation(len(entries)), rng.permutation(p)
    Q_places, M_places = order[: p * p].reshape(p, p), order[p * p :].reshape(p, k)
    by_kind = np.empty_like(Q_places)
    by_kind[np.ix_(kind, kind)] = Q_places
    places = Places(kind, by_kind * (1 - np.eye(p, dtype=int)), by_kind.diagonal().copy(), M_places)
    references = np.empty((1, len(entries), len(entries)))
    references[..., order] = entries + np.diag(rng.choice([-1, 1], len(entries)))
    actions = np.tile([CHECK, RECORD], len(entries))
    stops = Stops(np.zeros_like(actions), actions, references, places)
    states, peaks = Chain().start(setup).visit(stops, np.empty(0))
    np.testing.assert_allclose(states[0, 0], entries, atol=1e-13)
    is_in_Q = np.append(np.triu(np.ones((p, p))), np.zeros((p, k)))  # Only its triangle is read.
    is_in_M = np.arange(len(entries)) >= p * p
    np.testing.assert_allclose(peaks[0, :-1], np.column_stack([is_in_Q, is_in_M]), atol=1e-13)


def test_a_shorter_horizon_takes_the_peaks_up_to_it():
    settings = {"d": 512, "p": 2, "gamma": 1, "seeds": 8, "progress": False}
    long, short = (sl.sweep(**settings, horizon=x, records=x + 1) for x in (4, 2))
    assert sl.summary(long, horizon=2).error_mean.item() == sl.summary(short).error_mean.item()
    assert sl.summary(long).error_mean.item() > sl.summary(short).error_mean.item()
    runs = sl.dataset(short)
    assert (
        runs.error.mean() > 1.1 * np.maximum(runs.distance_Q, runs.distance_M).max("record").mean()
    )


@pytest.mark.parametrize("t", [[2], np.linspace(0, 2, 65)])
def test_the_predicted_error_is_over_every_step_too(t):
    model, d = sl.Model(**NOISY), 512
    predicted, root = sl.fluctuations(model, t=t), np.sqrt(model.dt(d))
    expected = predicted.error_mean.item() - predicted.error_shortfall[-1].item() * root
    assert_mean(sl.compare(model, d=d, t=[2], seeds=4096).error.values / root, expected)
