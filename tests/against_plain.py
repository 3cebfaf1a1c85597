"""Checks of any model against the reference SGD of `plain.py`: the engines, the drift and the
noise.

An engine is checked on the *same draws*: a copy of its generator gives the numbers that it is about
to use, and these are turned into an input in R^d for the reference. The two must then agree at
every step. The engines are also checked in law, by the first two moments of many runs.
"""

import numpy as np

import sgdlimit as sl
from sgdlimit import engines
from sgdlimit.engines.chain import frames
from sgdlimit.engines.protocol import Setup
from sgdlimit.engines.weights.geometry import draw_coordinates
from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import aligned_zeros
from sgdlimit.kernels.random import Generator, normals
from sgdlimit.problem import starts
from sgdlimit.problem.model import in_dimension
from sgdlimit.theory.noise.linearisation import Linearisation

import plain
from helpers import assert_mean, assert_same_mean

STEPS = 300


@Kernel
def _chi_square(state, normal, freedom, out):
    generator = Generator(state.in_lanes())
    out.in_lanes()[0] = generator.chi_square(normal.in_lanes()[0], freedom)
    generator.save()


@Kernel
def _weights_draw(state, x, d, noise):
    generator = Generator(state.in_lanes())
    noise[0] = draw_coordinates(generator, x, d, "gaussian")
    generator.save()


class Draws:
    """A copy of the generator in a run's saved state, which gives what the run will draw next."""

    def __init__(self, saved):
        self.state = aligned_zeros(4, dtype=np.uint64)
        self.state[:] = saved["generator"][0].reshape(4, -1)

    def normals(self, count):
        return normals(self.state[None], count)[0, :, 0]

    def chi(self, normal, freedom):
        out = aligned_zeros(1)
        _chi_square(self.state, aligned_zeros(1) + normal, float(freedom), out)
        return np.sqrt(out[0, 0])

    def fill_input(self, x, d, zeta):
        """Write the next input of the engine `weights` into x, and its label's noise into ζ."""
        _weights_draw(self.state, x, d, zeta)


def start_of(model, student, teacher, a=None):
    """Return the overlaps of some weights, and the students' weights. With `spherical`, those are
    first put on the sphere."""
    if model.spherical:
        student = student / np.sqrt((student**2).mean(1, keepdims=True))
    if model.spectrum:
        return sl.Overlaps(*plain.by_band(model, student, teacher), a=a), student
    return sl.Overlaps(*plain.overlaps(student, teacher), a=a), student


class _OneRun:
    """An engine's run, a copy of its generator, and the reference SGD from the same start."""

    def __init__(self, engine, model, student, teacher, a):
        self.d = student.shape[1]
        self.model = model = in_dimension(model, self.d)
        self.start, student = start_of(model, student, teacher, a)
        variables = starts.initial_variables(self.start, model)
        first = starts.resolve(self.start, model)
        setup = Setup(model, self.d, ["a stream"], [first], variables, bool(model.spectrum))
        self.runs = engines.choose(engine, "cpu", model, self.d).start(setup)
        self.layout, self.draws = setup.layout, Draws(self.runs.save())
        self.plain = plain.Learner(model, student, teacher, **variables)

    def step(self, x, zeta):
        """Step the reference on x and ζ, and the engine on the draws that they were made from. Then
        compare the two states."""
        factors = np.array([plain.schedule(self.model, self.plain.samples / self.d)], float)
        actual = self.layout.unpack(self.runs.advance(np.array([1]), factors)[0, 0])
        self.plain.step(np.atleast_2d(x), np.atleast_1d(zeta))
        for name, block in actual.items():
            np.testing.assert_allclose(block, self.plain.state()[name], rtol=0, atol=1e-9)

    def basis(self, factor, band=0):
        """Return two sets of orthonormal rows in a band: the axes along which the weights'
        coordinates are the factor, and the rest."""
        first, last = plain.band_edges(self.model, self.d)[band : band + 2]
        rows = np.vstack([self.plain.teacher, self.plain.student, self.plain.velocity])
        left, _, right = np.linalg.svd(factor.T @ rows[: len(factor), first:last])
        right = np.pad(right, [(0, 0), (first, self.d - last)])
        return left @ right[: len(left)], right[len(left) :]


def _triangular_draws(run):
    """Return the input and the label's noise that the triangular chain will draw next."""
    p, k, d = run.model.p, run.model.k, run.d
    n, (column, row) = p + k, np.triu_indices(p)
    state, factor = run.runs.save()["state"][0], np.zeros((n, n))
    factor[:, :k] = state[: n * k].reshape(n, k)
    factor[k + row, k + column] = state[n * k : n * k + len(row)]
    inside, outside = run.basis(factor)
    z = run.draws.normals(n + 2)
    return z[:n] @ inside + (run.draws.chi(z[n + 1], d - n) * outside[0] if d > n else 0), z[n]


def _frame_draws(run):
    """Return the inputs and the labels' noise that the chain of frames will draw next."""
    model, saved = run.model, run.runs.save()
    capacities, columns = frames.capacities(model, run.d), saved["columns"][0]
    lasting = model.k + model.p * (2 if model.momentum else 1)
    side_by_side = saved["state"][0].reshape(capacities.sum(), -1).T[:lasting]
    band_frames = np.split(side_by_side, np.cumsum(capacities)[:-1], axis=1)
    bases = [run.basis(frame[:, : columns[n]], n) for n, frame in enumerate(band_frames)]
    inside = np.vstack([axes for axes, _ in bases])
    drawn = np.array([run.draws.normals(len(inside) + 1) for _ in range(model.batch)])
    x, zeta = drawn[:, :-1] @ inside, drawn[:, -1]

    rank, along = min(model.batch, model.p), np.eye(model.batch)
    if model.batch > model.p:  # Only the inputs' parts along the updates count.
        q, r = np.linalg.qr(run.plain.gradients(x, zeta)[0])
        along = q * np.sign(r.diagonal())
    for _, outside in bases:
        bartlett = np.zeros((rank, min(rank, len(outside))))
        for c in range(bartlett.shape[1]):
            bartlett[c:, c] = run.draws.normals(rank - c)
            bartlett[c, c] = run.draws.chi(bartlett[c, c], len(outside) - c)
        x += along @ bartlett @ outside[: bartlett.shape[1]]
    return x, zeta


def chain_on_the_same_draws(model, student, teacher, a=None):
    run = _OneRun("overlaps", model, student, teacher, a)
    draws = _frame_draws if "columns" in run.runs.save() else _triangular_draws
    for _ in range(STEPS):
        run.step(*draws(run))


def weights_on_the_same_draws(model, student, teacher, a=None):
    n, d = model.p + model.k, student.shape[1]
    run = _OneRun("weights", model, student, teacher, a)
    state = run.runs.save()["state"][0]
    teacher, student = np.split(state[:n].reshape(n, -1)[:, :d] * np.sqrt(d), [model.k])
    actual, _ = start_of(model, student, teacher)
    np.testing.assert_allclose(actual.omega, run.start.omega, rtol=0, atol=1e-13)
    run.plain.teacher, run.plain.student = teacher, student
    for _ in range(STEPS):
        x, zeta = aligned_zeros(model.batch, state.shape[1]), np.zeros((model.batch, 1))
        for sample in range(model.batch):
            run.draws.fill_input(x[sample], d, zeta[sample])
        run.step(x.reshape(model.batch, -1)[:, :d], zeta[:, 0])


def engines_in_law(model, student, teacher, a=None, steps=8, runs=20_000):
    """Assert that both engines have the reference's first two moments, at the weights' own d."""
    d = student.shape[1]
    start, student = start_of(model, student, teacher, a)
    options = {"d": d, "t": steps * model.dt(d), "seeds": runs, "bands": bool(model.spectrum)}
    expected = plain.Learner(model, student, teacher, a).train(
        steps, runs, np.random.default_rng(0)
    )
    for engine in "overlaps", "weights":
        end = sl.simulate(model, start, engine=engine, **options)
        for name in set(expected) & set(end):
            actual = end[name].values[:, 0]
            assert_same_mean(actual, np.broadcast_to(expected[name], actual.shape))
            assert_same_mean(actual**2, np.broadcast_to(expected[name], actual.shape) ** 2)


def _rates(model, start, count):
    normals = np.random.default_rng(0).standard_normal((count, start.omega[..., 0].size + 1))
    return plain.step_rates(model, start.omega, normals, start.a)


def drift_and_risk(model, start):
    """Assert that the drift ψ and the risk are the means of the reference's step."""
    actual = sl.drift(model, start)
    Q, M, a, risk = _rates(model, start, 150_000)
    assert_mean(Q, actual.Q.values)
    assert_mean(M, actual.M.values)
    assert_mean(risk, sl.integrate(model, start, t=0).risk.item())
    if "a" in actual:
        assert_mean(a, actual.a.values)


def step_covariance(model, start):
    """Assert that Σ is the covariance of the reference's step."""
    linear = Linearisation(model, starts.resolve(start, model))
    Q, M, a, _ = _rates(model, start, 50_000)
    rates = np.hstack([Q[:, *np.tril_indices(model.p)], M.reshape(len(M), -1), a])
    actual = linear.step_covariance(linear.drift.start, 2**17, np.random.default_rng(1))
    actual = linear.drift.entries.totals(linear.drift.entries.totals(actual).T)
    rates = rates[:, : len(actual)]
    rates -= rates.mean(axis=0)
    assert_mean(rates[:, :, None] * rates[:, None, :] / model.batch, actual)


def predicted_spread(model, start, t=0.2, d=1000, seeds=2048):
    """Assert that runs lie around the ODE with the predicted variance. With 2048 seeds, the
    tolerance is 7% of the standard deviation."""
    runs = sl.compare(model, start, d=d, t=[t], seeds=seeds)
    predicted = sl.fluctuations(model, start, t=runs.time)
    for name in {"Q", "M", "a", "risk"} & set(runs):
        gaps = (runs[name] - runs[f"{name}_ode"]).values / np.sqrt(model.dt(d))
        assert_mean(gaps, 0)
        assert_mean(gaps**2, predicted[f"{name}_std"].values ** 2)
