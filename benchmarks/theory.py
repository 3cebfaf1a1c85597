"""The CPU time and the stated error of some ODEs and predictions, on one core.

python benchmarks/theory.py
"""

import os
import time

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
