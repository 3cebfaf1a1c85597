"""The accuracy of three approximations, each against a slower way to the same number.

python benchmarks/accuracy.py [checks] [diffusion] [averages]
"""

import sys
import warnings

import numpy as np
from closed_forms import cases, in_a_new_process, switch_off_closed_forms
from speed import seconds

import sgdlimit as sl
from sgdlimit.theory.means import recognition
from sgdlimit.theory.means.averages import lattice

CHECKED_STEPS, CHECKED_SEEDS, DIFFUSION_SEEDS = 4096, 128, 4096
SMALL = {"p": 1, "k": 1, "gamma": 0.5, "noise": 0.01}
WIDER = {"p": 4, "k": 2, "gamma": 4, "noise": 0.01}
# For each model that keys describe: those keys, its start and its horizon.
NETWORKS = {
    "p=1": (SMALL, "fixed", 2),
    "p=1, to t=20": (SMALL, "fixed", 20),
    "p=4": (WIDER, "span", 2),
    "p=8": ({"p": 8, "k": 4, "gamma": 8, "noise": 0.01}, "fixed", 2),
    "relu": (SMALL | {"activation": "relu"}, "fixed", 2),
    "a spectrum": (WIDER | {"spectrum": [0.5, 1.5]}, "fixed", 1),
    "a pulse": (SMALL | {"schedule": "0.05 + step(t - 1)*step(1.2 - t)"}, "fixed", 2),
}


def models():
    """Yield the name, the model, the start and the horizon of each network and then of each model
    of `closed_forms.py`."""
    for name, (keys, start, horizon) in NETWORKS.items():
        yield name, sl.Model(**keys), start, horizon
    for case in cases():
        model = sl.Model(**case["model"])
        yield case["name"], model, sl.Overlaps(**case["start"]), 2 * model.dt(1)


def print_checks():
    """Print the mean error that the checks find, over that of the same runs at every step."""
    print("| model | checked over true mean error |\n|---|---|")
    for name, model, start, horizon in models():
        d = round(CHECKED_STEPS * model.dt(1) / horizon)
        times = np.arange(CHECKED_STEPS + 1) * model.dt(d)
        checked = sl.compare(model, start, d=d, t=times[-1:], seeds=CHECKED_SEEDS).error
        runs = sl.compare(model, start, d=d, t=times, seeds=CHECKED_SEEDS)
        gaps = [abs(runs[x] - runs[f"{x}_ode"]).values.max(axis=(1, 2, 3)) for x in "QM"]
        print(f"| {name} | {checked.values.mean() / np.maximum(*gaps).mean():.4f} |", flush=True)


def print_diffusion():
    """Print the diffusion's mean error over the predicted one, with a standard error."""
    print("| model | diffusion over predicted mean error |\n|---|---|")
    for name, (keys, start, horizon) in NETWORKS.items():
        model, d = sl.Model(**keys), 10**10
        options = {"d": d, "t": [horizon], "seeds": DIFFUSION_SEEDS, "engine": "diffusion"}
        errors = sl.compare(model, start, **options).error.values / np.sqrt(model.dt(d))
        predicted = sl.fluctuations(model, start, t=[horizon])
        mean = predicted.error_mean.item()
        spread = np.hypot(errors.std() / np.sqrt(len(errors)), predicted.error_se.item())
        print(f"| {name} | {errors.mean() / mean:.3f} ± {spread / mean:.3f} |", flush=True)


def solve_without(keys, switched_off):
    """Return the time and the stated error of an ODE, as text. This needs a new process."""
    warnings.simplefilter("ignore")
    if "closed forms" in switched_off:
        switch_off_closed_forms()
    if "the lattice" in switched_off:
        lattice.affordable_size = lambda *_: None
    if "factored steps" in switched_off:
        recognition.factored_step = lambda _: None
    solutions = []

    def solve(noise):
        model = sl.Model(**keys, gamma=keys["p"], noise=noise)
        solutions.append(sl.integrate(model, "fixed", t=np.linspace(0, 10, 21)))

    # This compiles. Its other noise keeps it from sharing the timed solve's work.
    solve(noise=2e-3)
    return f"{seconds(lambda: solve(noise=1e-3)):.2g} s, {solutions[-1].solver_error.item():.0e}"


def print_averages():
    """Print each network's ODE by its best method, and by those that it would fall back on."""
    fallbacks = ["closed forms", "the lattice"], ["closed forms", "factored steps"]
    print("| model | best method | 65,536 Sobol' points | as a sampled ODE |\n" + "|---" * 4 + "|")
    for keys in (
        {"activation": "tanh", "p": 2, "k": 2},
        {"activation": "tanh", "p": 8, "k": 4},
        {"teacher_activation": "relu", "p": 8, "k": 4},
    ):
        cells = [in_a_new_process(solve_without, keys, off) for off in ([], *fallbacks)]
        print(f"| {keys} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tables = {"checks": print_checks, "diffusion": print_diffusion, "averages": print_averages}
    for name in sys.argv[1:] or tables:
        tables[name]()
