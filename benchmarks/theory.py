"""The CPU time and the stated error of some ODEs and predictions, on one core.

The second table has ODEs of steps on vectors, with their true errors against the public
programs' trajectories in tests/reference/vectors.json, where those are exact.

python benchmarks/theory.py
"""

import json
import os
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

import sgdlimit as sl

ROUNDS = 3


def model(p=8, **changes):
    return sl.Model(p=p, k=4, gamma=p, noise=1e-3, **changes)


# For each row of the table: the function, its model, its start, its last time and its options.
WORK = {
    "relu's ODE to t=100": (sl.integrate, model(activation="relu"), "fixed", 100, {}),
    "tanh's ODE to t=100, from `span`": (sl.integrate, model(activation="tanh"), "span", 100, {}),
    "erf's ODE to t=10⁵, from `span`": (sl.integrate, model(), "span", 1e5, {}),
    "the gradient flow at p=128 to t=20, from `span`": (
        sl.integrate,
        model(128),
        "span",
        20,
        {"limit": "gradient_flow"},
    ),
    "`sl.fluctuations` to t=2": (sl.fluctuations, model(), "fixed", 2, {}),
}


REFERENCES = Path(__file__).parents[1] / "tests/reference/vectors.json"
# These two references are means of runs, and a limit of small steps, so they show no true error.
INEXACT_REFERENCES = ("linear_vae", "attention_with_positions")
SPIKES = "x = ([2, 1] * normal(k)) @ W_star + input()"
# Steps on vectors that have no reference. Each has p = k = 2, γ = 0.6 and the start below.
VECTOR_STEPS = {
    "attention": "x = input(2); y0 = softmax(z @ z.T); f = softmax(h @ h.T);"
    "loss = sum((y0 - f)^2) / 2; risk = 2 * loss",
    "pooling": "x = input(3)",
    "contrastive": "x = 1.5 * normal() * outer([1, 1, 0], W_star[0]) + input(3); v = tanh(h);"
    "loss = softplus(v[0] @ v[2] - v[0] @ v[1]); risk = loss",
    "Sanger's rule": f"{SPIKES}; dW = gamma * (outer(h, x) - tril(outer(h, h)) @ W);"
    "risk = -sum(h^2)",
    "autoencoder": f"{SPIKES}; gap = x - sigma(h) @ W; loss = gap @ gap / 2;"
    "risk = gap @ gap - x @ x",
    "averaged weights": "f = sigma(h[0]); risk = (y0 - sigma(h[1]))^2;"
    "dW = [-gamma * grad(loss, W)[0], 2 * (W[0] - W[1])]",
    "three layers": "B(0) = [[0.8, -0.4], [0.2, 0.9]]; f = mean(tanh(B @ sigma(h)));"
    "dB = -gamma * grad(loss, B)",
}
VECTOR_START = {"Q": [[0.8, 0.1], [0.1, 1.1]], "M": [[0.2, -0.1], [0.05, 0.3]]}


def vector_cases():
    """Yield each case on vectors, in the form that the file of references has."""
    yield from json.loads(REFERENCES.read_text())["cases"]
    for name, equations in VECTOR_STEPS.items():
        keys = {"p": 2, "k": 2, "gamma": 0.6, "equations": equations}
        yield {"name": name, "model": keys, "start": VECTOR_START, "alpha": [0.5, 1, 2]}


def vector_row(case):
    """Return the table's row for one solve at the default settings, with any compiling."""
    began = time.process_time()
    ode = sl.integrate(sl.Model(**case["model"]), sl.Overlaps(**case["start"]), alpha=case["alpha"])
    seconds, true_error = time.process_time() - began, ""
    if "Q" in case and case["name"] not in INEXACT_REFERENCES:
        expected = {"Q": case["Q"], "M": case["M"]} | case["variables"]
        true_error = f"{max(np.abs(ode[x].values - expected[x]).max() for x in expected):.1e}"
    stated = " | ".join(f"{float(ode[name]):.1e}" for name in ("solver_error", "risk_error"))
    return f"| {case['name']} | {seconds:.2g} s | {stated} | {true_error} |"


def measure(function, model, start, horizon, options):
    """Return the CPU seconds of one call, and its stated error or NaN."""
    began = time.process_time()
    result = function(model, start, t=np.linspace(0, horizon, 65), **options)
    return time.process_time() - began, float(result.get("solver_error", np.nan))


if __name__ == "__main__":
    print("| p=8, k=4 | CPU time | stated error |\n|---|---|---|")
    for name, arguments in WORK.items():
        seconds, error = np.median([measure(*arguments) for _ in range(ROUNDS)], axis=0)
        print(f"| {name} | {seconds:.2g} s | {error:.0e} |", flush=True)
    print("\n| step | CPU time | `solver_error` | `risk_error` | true error |\n" + "|---" * 5 + "|")
    for case in vector_cases():
        print(vector_row(case), flush=True)
