"""Evaluating a derived ODE as a user's program would, and holding it against the solver."""

import numpy as np
import sympy
from scipy.stats import norm, qmc

import sgdlimit as sl
from sgdlimit.problem.language.equations import measure_names
from sgdlimit.problem.starts import first_values
from sgdlimit.theory.derivation.special import Expectation

from helpers import SIGMAS

SCRAMBLES, POINTS = 8, 2**11


def random_start(model, seed=0):
    """Return a start of full rank, in which each variable that the model holds is random too."""
    rng, p = np.random.default_rng(seed), model.p
    units, count = p + model.k, len(model.spectrum.values) if model.spectrum else 1
    rows = rng.normal(0.3, size=(count, units, 2 * units)) / np.sqrt(2 * units * count)
    if model.spherical:
        rows[:, :p] /= np.sqrt((rows[:, :p] ** 2).sum(axis=(0, 2), keepdims=True))
    omega = (rows @ rows.swapaxes(1, 2))[... if model.spectrum else 0]
    shapes = first_values.shapes({}, model)
    variables = {name: rng.uniform(0.2, 0.9, shape) for name, shape in shapes.items()}
    blocks = omega[..., :p, :p], omega[..., :p, p:], omega[..., p:, p:]
    return sl.Overlaps(*blocks, variables=variables)


def by_entry(arrays):
    """Return each entry of some named arrays, by the name of its symbol."""
    return {
        f"{name}{list(index) or ''}": float(value)
        for name, array in arrays.items()
        for index, value in np.ndenumerate(array)
    }


def numbers_at(ode, start, alpha=0.0):
    """Return the number for each symbol's name."""
    blocks = {"Q": start.Q, "M": start.M, "P": start.P}
    if spectrum := ode.model.spectrum:
        by_band = {f"{name}_band": block for name, block in blocks.items()}
        blocks = {name: np.tensordot(spectrum.values, x, 1) for name, x in blocks.items()} | by_band
    parameters = {symbol.name: value for symbol, value in ode.parameters.items()}
    shapes = first_values.shapes({}, ode.model)
    variables = {name: start.variables[name].reshape(shape) for name, shape in shapes.items()}
    return by_entry(blocks) | by_entry(variables) | parameters | {"alpha": alpha}


def computed(expression, numbers):
    """Return a closed expression's value in NumPy. `numbers` may have arrays."""
    symbols = list(expression.free_symbols)
    plain = sympy.symbols(f"x:{len(symbols)}", real=True)  # lambdify is slow to rename them.
    renamed = expression.xreplace(dict(zip(symbols, plain, strict=True)))
    function = sympy.lambdify(plain, renamed, docstring_limit=0)
    with np.errstate(all="ignore"):
        return function(*(np.asarray(numbers[symbol.name]) for symbol in symbols))


def _sampled(mean, numbers, points):
    """Return an estimate of a mean that was left from each scramble, by its own stated law."""
    size, values = len(mean.variables), {}
    shape = SCRAMBLES, points, size + len(mean.uniforms)
    uniforms = [qmc.Sobol(shape[2], seed=seed).random(points) for seed in range(SCRAMBLES)]
    columns = np.moveaxis(np.array(uniforms), -1, 0)
    if size:
        exact = {symbol: numbers[symbol.name] for symbol in mean.covariance.free_symbols}
        variances, axes = np.linalg.eigh(np.array(mean.covariance.xreplace(exact), float))
        root = (axes * np.sqrt(variances.clip(0)))[:, ::-1]
        normals = np.tensordot(root, norm.ppf(columns[:size]), 1)
        values |= zip(mean.variables, normals, strict=True)
    values |= zip(mean.uniforms, columns[size:], strict=True)
    samples = computed(mean.integrand, numbers | {x.name: value for x, value in values.items()})
    return np.broadcast_to(samples, shape[:2]).mean(axis=1)


def values_and_errors(ode, numbers, points=POINTS):
    """Return each key's value with its standard error, which is 0 unless a mean is left."""
    results, estimates, stand_ins = {}, {}, {}
    for key, expression in ode.items():
        for mean in expression.atoms(Expectation) - stand_ins.keys():
            stand_ins[mean] = sympy.Symbol(f"mean {len(stand_ins)}")
            estimates[stand_ins[mean].name] = _sampled(mean, numbers, points)
        values = computed(expression.xreplace(stand_ins), numbers | estimates)
        results[key] = np.mean(values), np.std(values) / np.sqrt(SCRAMBLES - 1)
    return results


def assert_matches_solver(model, points=POINTS):
    """Hold every key at a random state against `sl.drift` and the measures, and return the ODE."""
    ode, start = sl.derive(model), random_start(model)
    drift, measured = sl.drift(model, start), sl.integrate(model, start, t=[0]).isel(time=0)
    t_of_alpha = max(model.gamma_eff, model.gamma_eff**2)
    expected = by_entry({name: rate.values * t_of_alpha for name, rate in drift.items()})
    errors = dict.fromkeys(expected, drift.attrs.get("quadrature_error", 0) * t_of_alpha)
    for name in measure_names(model):
        entries = by_entry({name: measured[name].values})
        expected |= entries
        errors |= dict.fromkeys(entries, float(measured[f"{name}_error"].max()))
    lower_triangle = {f"Q[{j}, {l}]" for j in range(model.p) for l in range(j)}
    assert {key for key in ode if "_band[" not in key} == expected.keys() - lower_triangle
    for key, (value, error) in values_and_errors(ode, numbers_at(ode, start), points).items():
        if key in expected:
            allowed = 1e-10 * (1 + abs(value)) + 2 * (SIGMAS * error + errors[key])
            assert abs(value - expected[key]) <= allowed, (key, value, expected[key], allowed)
    return ode
