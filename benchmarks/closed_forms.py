"""The ODE and the records of models that have closed forms, beside the same work by sampling.

    python benchmarks/closed_forms.py [NAME ...]

Each ODE is solved in a new process with an empty cache of kernels, so its time counts the
derivation and all compiling. Its error is the largest gap to a reference, over the overlaps and
the variables. docs/performance.md has the rest of the method. The name "rate" is a whole study.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from scipy.integrate import solve_ivp
from speed import RECORDS, ROUNDS, our_step, record_seconds, seconds

import sgdlimit as sl
from sgdlimit.runs.batch import engine_setup
from sgdlimit.runs.case import Case
from sgdlimit.theory.means.closed_forms.expansion import Expansion
from sgdlimit.theory.means.closed_forms.terms import TooLargeError

D, STEPS, STEP_SEEDS = 1000, 2**14, 64
PLAIN_STEP = partial(our_step, 4, D, "overlaps", STEP_SEEDS, STEPS, k=2)
REFERENCES = Path(__file__).parents[1] / "tests/reference"
PUBLISHED = "dropout", "convolution", "denoising_autoencoder", "gan_one_feature"
Q = np.array([[0.5, 0.1, -0.05], [0.1, 0.4, 0.08], [-0.05, 0.08, 0.6]])
M = np.array([[0.2, 0.05], [-0.1, 0.15], [0.05, -0.1]])
SPIKES = "x = ([2, 1] * normal(k)) @ W_star + input(); risk = -sum(h^2); "
# For each model with no published trajectory: p, k, γ and its equations.
OTHERS = {
    "perceptron": (1, 1, 1, "y0 = sign(z1); risk = step(-y0 * h[0]); dw = gamma * y0 * risk"),
    "biases": (
        *(3, 2, 1),
        "b(0) = [0.1, -0.2, 0.3]; db = -gamma * grad(loss, b); f = mean(sigma(h + b));"
        "y0 = mean(sigma(z + [0.5, -0.5]))",
    ),
    "dropout_in_the_risk": (3, 2, 1, "f = mean(bernoulli(0.7 * ones(p)) * sigma(h)) / 0.7"),
    "adagrad_norm": (
        *(3, 2, 1),
        "G(0) = 0.25; u = grad(loss, h); dG = sum(u^2) * xx; dw = -gamma * u / sqrt(G)",
    ),
    "oja": (1, 2, 0.2, SPIKES + "dW = gamma * (outer(h, x) - outer(h, h) @ W)"),
    "sanger": (2, 2, 0.2, SPIKES + "dW = gamma * (outer(h, x) - tril(outer(h, h)) @ W)"),
}


FLIPPED_LABELS = (
    "y0 = sign(z1); y = y0 * (1 - 2 * bernoulli(0.1)); dw = gamma * y * step(-y * h);"
    "risk = step(-y0 * h[0])"
)


def cases():
    """Yield each case, in the form that the files of references have."""
    for name, (p, k, gamma, equations) in OTHERS.items():
        model = {"p": p, "k": k, "gamma": gamma, "equations": equations}
        start = {"Q": Q[:p, :p], "M": M[:p, :k]}
        yield {"name": name, "model": model, "start": start, "alpha": [0.5, 1, 2]}
    for file in "equations.json", "vectors.json":
        published = json.loads((REFERENCES / file).read_text())["cases"]
        yield from (case for case in published if case["name"] in PUBLISHED)


def tight_solution(case):
    """Return the overlaps and the variables from SciPy's DOP853 on `sl.drift`, at a tolerance of
    1e-13. That shares the closed forms, and so shows only the error of the solver."""
    model, start = sl.Model(**case["model"]), sl.Overlaps(**case["start"])
    ode = sl.integrate(model, start, alpha=[0, *case["alpha"]])
    first = {name: ode[name].values[0] for name in sl.drift(model, start).data_vars}
    ends = np.cumsum([block.size for block in first.values()])

    def unpack(flat):
        parts = zip(first.items(), np.split(flat, ends[:-1], axis=-1), strict=True)
        return {name: x.reshape(x.shape[:-1] + block.shape) for (name, block), x in parts}

    def drift(_, flat):
        blocks = unpack(flat)
        rates = sl.drift(model, sl.Overlaps(blocks.pop("Q"), blocks.pop("M"), variables=blocks))
        return np.concatenate([rates[name].values for name in first], axis=None)

    flat, times = np.concatenate([*first.values()], axis=None), ode.time.values[1:]
    solution = solve_ivp(drift, (0, times[-1]), flat, "DOP853", times, rtol=1e-13, atol=1e-14)
    return unpack(solution.y.T)


def step_seconds(model):
    """Return the time of one seed's step. The engine is called directly, so no record counts."""
    case = Case(model=model, start="fixed", d=D, steps=(0, STEPS), odes=())
    runs = case.backend.start(engine_setup(case, range(STEP_SEEDS)))
    return seconds(lambda: runs.advance(np.array([STEPS]), np.empty(0)), STEPS * STEP_SEEDS)


def record_costs(model, is_closed):
    """Return a record's cost in plain steps and in its own, with its share of the fixed cost
    of a call of `simulate`. For a closed form, also return the cost of a further record in its own
    steps, from a call with ten times as many."""
    timers = [PLAIN_STEP, partial(step_seconds, model), partial(record_seconds, model)]
    if is_closed:
        timers.append(partial(record_seconds, model, 10 * RECORDS))
    for compiling in *timers[:2], partial(record_seconds, model, 2):
        compiling()
    rounds = [[timer() for timer in timers] for _ in range(3 * ROUNDS if is_closed else 1)]
    plain, own, few, *many = np.median(rounds, axis=0)
    return [few / plain, few / own, (10 * many[0] - few) / 9 / own] if is_closed else [few / plain]


def switch_off_closed_forms():
    """Make every derivation of a closed form fail, for the rest of this process."""

    def refuse(*_):
        raise TooLargeError("the benchmark has switched the closed forms off")

    Expansion.value = refuse


def measure(case, is_closed):
    """Return the ODE's time and its solution, and a record's costs. This needs a new process."""
    warnings.simplefilter("ignore")
    if not is_closed:
        switch_off_closed_forms()
    integrate, solutions = sl.integrate, []  # Importing is not timed.

    def solve():
        model, start = sl.Model(**case["model"]), sl.Overlaps(**case["start"])
        solutions.append(integrate(model, start, alpha=case["alpha"]))

    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        time = seconds(solve)
        return time, solutions[0], record_costs(sl.Model(**case["model"]), is_closed)


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def row(case):
    is_published = "Q" in case
    expected = (
        {"Q": case["Q"], "M": case["M"]} | case["variables"]
        if is_published
        else tight_solution(case)
    )
    cells = [case["name"], "published" if is_published else "tighter solve"]
    for is_closed in True, False:
        time, ode, records = in_a_new_process(measure, case, is_closed)
        error = max(np.abs(ode[name].values - values).max() for name, values in expected.items())
        stated = f"{error:.1e} ({ode.solver_error.item():.1e})"
        cells += [f"{time:.2g} s", stated, *(f"{steps:,.0f}" for steps in records)]
    return f"| {' | '.join(cells)} |"


def rate_study():
    """Return the time and the verdicts of a default rate study. This needs a new process."""
    sweep, results = sl.sweep, []
    keys = {"kind": "rate", "p": 1, "k": 1, "equations": FLIPPED_LABELS}
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        time = seconds(lambda: results.append(sweep(**keys, progress=False)))
        return time, sl.refit(results[0]).to_pandas()[["estimate", "verdict"]]


if __name__ == "__main__":
    closed = (
        "ODE",
        "error (stated)",
        "record, plain steps",
        "own steps",
        "a further record, own steps",
    )
    titles = "model", "reference", *closed, "sampled: ODE", "error (stated)", "record, plain steps"
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    for case in cases():
        if case["name"] in sys.argv[1:] or not sys.argv[1:]:
            print(row(case), flush=True)
    if "rate" in sys.argv[1:] or not sys.argv[1:]:
        time, verdicts = in_a_new_process(rate_study)
        print(f"\nA rate study of a perceptron with flipped labels takes {time:.2g} s.\n{verdicts}")
