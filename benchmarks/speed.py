"""The engines and the drift beside simple NumPy, side by side on one core.

    python benchmarks/speed.py [--nn2pp DIR] [--committee PYTHON]

docs/performance.md gives the method, and how to build the two public programs.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from scipy.special import erf

import sgdlimit as sl

K, NOISE, ROUNDS = 4, 1e-3, 5
RECORDS, RECORD_SEEDS = 100, 32
OPTIONS = [
    ("spherical", True),
    ("schedule", "1/(1 + alpha)"),
    ("momentum", 0.9),
    ("equations", "y = mean(sigma(z)) + sqrt(noise)*zeta; dw = -gamma*grad((y - f)^2/2, h)"),
    *(("batch", size) for size in (2, 8, 64, 1024)),
]
TASKS = [
    {},
    {"target": "z1 + z1*z2"},
    {"target": "sign(z1*z2)"},
    {"target": "step(z1 + 0.3*zeta)"},
    {"target": "step(z1 + 0.3*zeta)", "loss": "logistic", "activation": "linear"},
    {"target": "step(z1 + 0.3*zeta)", "loss": "logistic"},
]
Timer = Callable[[], float]


def seconds(work: Callable[[], object], count: int = 1) -> float:
    began = time.process_time()
    work()
    return (time.process_time() - began) / count


def numpy_step(p: int, d: int) -> float:
    """Return the time of one step on the weights, as a careful user of NumPy would write it."""
    rng, steps = np.random.default_rng(0), 10**7 // (p * d) * 3
    W, teacher = rng.standard_normal((p, d)), rng.standard_normal((K, d))
    to_field, rate, sd = 1 / np.sqrt(2 * d), np.sqrt(2 / (np.pi * d)) / 10, np.sqrt(NOISE)

    def train() -> None:
        for _ in range(steps):
            x = rng.standard_normal(d)
            fields = to_field * (W @ x)
            y = erf(to_field * (teacher @ x)).sum() / K + sd * rng.standard_normal()
            push = rate * (y - erf(fields).sum() / p) * np.exp(-fields * fields)
            np.add(W, np.outer(push, x), out=W)

    return seconds(train, steps)


def numpy_variance_term(omega: np.ndarray, p: int) -> np.ndarray:
    """Return the lower triangle of the drift's variance term, which is nearly all of its cost."""
    c, s = np.r_[np.full(p, -1 / p), np.full(K, 1 / K)], 1 + omega.diagonal()
    term = np.zeros((p, p))
    for j in range(p):
        rest = s[: j + 1] - omega[j, : j + 1] ** 2 / s[j]
        u = omega[j] / np.sqrt(s[j])
        v = (omega[: j + 1] - u[: j + 1, None] * u) / np.sqrt(rest)[:, None]
        scale = 1 / np.sqrt(s - u * u - v * v)
        C = omega - u[:, None] * u - v[:, :, None] * v[:, None, :]
        mean = np.arcsin(C * scale[:, :, None] * scale[:, None, :]) @ c @ c
        term[j, : j + 1] = 2 / np.pi * (NOISE + 2 / np.pi * mean) / np.sqrt(s[j] * rest)
    return term


def our_step(
    p: int,
    d: int,
    engine: str,
    seeds: int,
    steps: int,
    noise: float = NOISE,
    k: int = K,
    **options: object,
) -> float:
    """Return the time of one sample, of which a run has `steps`."""
    model = sl.Model(p=p, k=k, gamma=p, noise=noise, **options)
    t = np.linspace(0, steps // model.batch * model.dt(d), 9)
    return seconds(lambda: sl.simulate(model, d=d, t=t, seeds=seeds, engine=engine), steps * seeds)


def nn2pp_step(folder: Path, p: int, d: int) -> float:
    """Return the time of nn2pp's step, from two lengths of run, so that its start is left out."""

    def run(length: float) -> float:
        with tempfile.TemporaryDirectory() as scratch:
            options = ["-N", d, "-K", p, "-M", K, "--g1", 1, "--g2", 1, "-a", length]
            before = os.times()
            command = [folder.resolve() / "nn2pp.exe", *map(str, options)]
            subprocess.run(command, cwd=scratch, check=True, capture_output=True)
            return sum(os.times()[2:4]) - sum(before[2:4])

    length = max(0.2, 5e6 / d**2)  # In units of d steps.
    return (run(2 * length) - run(length)) / (length * d)


def committee_drift(python: Path, start: sl.Overlaps) -> float:
    script = (
        "import sys, time, numpy as np\n"
        "from committee_learning.ode import ErfActivationFullODE as ODE\n"
        "P, Q, M = (np.load(sys.argv[1])[name] for name in 'PQM')\n"
        f"ode = ODE(P, Q, M, dt=1e-3, gamma_over_p=1.0, noise={NOISE}, quadratic_terms=True)\n"
        "began = time.process_time(); ode._update_step(); print(time.process_time() - began)"
    )
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(file := Path(scratch, "start.npz"), P=start.P, Q=start.Q, M=start.M)
        done = subprocess.run([python, "-c", script, file], check=True, capture_output=True)
    return float(done.stdout.split()[-1])


def compare(label: str, *timers: Timer | None) -> None:
    """Print the medians of rounds in which all take turns, after one to compile and warm up."""
    rounds = [[timer() if timer else np.nan for timer in timers] for _ in range(ROUNDS + 1)]
    ours, *others = np.median(rounds[1:], axis=0)
    cells = [f"{x * 1e6:,.6g} µs ({x / ours:,.4g}×)" if x > 0 else "" for x in others]
    print(f"| {label} | {ours * 1e6:,.5g} µs | {' | '.join(cells)} |", flush=True)


def compare_options() -> None:
    print("\n| a sample at p=8, d=10⁴, 64 seeds | vanilla | with the option |\n|---|---|---|")
    vanilla = partial(our_step, 8, 10**4, "overlaps", 64, 2**15)
    for option, value in OPTIONS:
        compare(f"`{option}: {value}`", vanilla, partial(vanilla, **{option: value}))


def record_seconds(model: sl.Model, records: int = RECORDS) -> float:
    """Return the time of one step and its record, with its share of the call's fixed cost."""
    run = partial(sl.simulate, model, d=1000, alpha=np.arange(records) / 1000, seeds=RECORD_SEEDS)
    return seconds(run, records * RECORD_SEEDS)


def compare_tasks() -> None:
    print("\n| a sample at p=8, 64 seeds | vanilla | bands, d=10⁴ | d=10⁹ |\n|---|---|---|---|")
    for count in 2, 8, 32:
        spectrum = np.linspace(0.5, 1.5, count)
        banded = (
            partial(our_step, 8, d, "overlaps", 64, 2**16 // count, spectrum=spectrum)
            for d in (10**4, 10**9)
        )
        compare(f"{count} bands", partial(our_step, 8, 10**4, "overlaps", 64, 2**15), *banded)

    print("\n| p=4, k=2 | a vanilla step | a record |\n|---|---|---|")
    for task in TASKS:
        step = partial(our_step, 4, 1000, "overlaps", 64, 2**14, k=2)
        compare(str(task), step, partial(record_seconds, sl.Model(p=4, k=2, gamma=1, **task)))


def compare_errors() -> None:
    print("\n| k=4 | `simulate` and `integrate` | `compare` |\n|---|---|---|")
    for p, d, seeds, options in [
        (8, 100, 2048, {}),
        (8, 10**4, 64, {}),
        (8, 10**3, 256, {"momentum": 0.9}),
        (64, 10**3, 64, {}),
        (512, 10**4, 1, {}),
    ]:
        model = sl.Model(p=p, k=K, gamma=p * (1 - options.get("momentum", 0)), **options)
        runs = {"d": d, "t": [2], "seeds": seeds}
        steps = [partial(sl.simulate, model, **runs), partial(sl.integrate, model, t=[2])]
        compare(
            f"p={p}, d={d} {options or ''}",
            lambda steps=steps: sum(map(seconds, steps)),
            partial(seconds, partial(sl.compare, model, **runs)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nn2pp", type=Path, help="a built copy of sgoldt/nn2pp")
    parser.add_argument("--committee", type=Path, help="a Python that has committee_learning")
    peers = parser.parse_args()
    if Path("/proc/cpuinfo").exists():
        print(*re.findall(r"model name.*: (.*)", Path("/proc/cpuinfo").read_text())[:1])
    print("\n| k=4 | sgdlimit | NumPy | public program |\n|---|---|---|---|")
    for engine, p, d, seeds, steps in [
        ("overlaps", 8, 10**3, 64, 50_000),
        ("overlaps", 8, 10**4, 64, 50_000),
        ("overlaps", 64, 10**4, 64, 4000),
        ("overlaps", 8, 10**4, 1, 400_000),
        ("weights", 8, 10**3, 1, 80_000),
        ("weights", 8, 10**4, 1, 8000),
    ]:
        compare(
            f"`{engine}`, p={p}, d={d}, {seeds} seed{'s' * (seeds > 1)}",
            partial(our_step, p, d, engine, seeds, steps),
            partial(numpy_step, p, d),
            partial(nn2pp_step, peers.nn2pp, p, d) if peers.nn2pp and p == 8 else None,
        )

    # A start with no symmetry, so that the drift takes no short cut.
    p, rows = 64, np.random.default_rng(0).standard_normal((64 + K, 1000))
    omega, model = rows @ rows.T / 1000, sl.Model(p=p, k=K, gamma=p, noise=NOISE)
    start = sl.Overlaps(omega[:p, :p], omega[:p, p:], omega[p:, p:])
    ours = sl.drift(model, start, limit="variance").Q
    np.testing.assert_allclose(np.tril(ours), numpy_variance_term(omega, p), atol=1e-13)
    compare(
        "drift, p=64",
        partial(seconds, lambda: [sl.drift(model, start) for _ in range(20)], 20),
        partial(seconds, lambda: numpy_variance_term(omega, p)),
        partial(committee_drift, peers.committee, start) if peers.committee else None,
    )

    print("\n| `overlaps`, p=8, 64 seeds | this d | d=10⁴ |\n|---|---|---|")
    for d in 10**2, 10**6, 10**9:
        compare(f"d={d}", *(partial(our_step, 8, x, "overlaps", 64, 30_000) for x in (d, 10**4)))
    compare_options()
    compare_tasks()
    compare_errors()
    print("\n| p=1, d=8, long past convergence | Δ=0 | Δ=1e-3 |\n|---|---|---|")
    for engine in "overlaps", "weights":
        compare(engine, *(partial(our_step, 1, 8, engine, 8, 10**6 // 2, x, 1) for x in (0, NOISE)))
    print("\n| d = p+k, where `auto` changes engine | `overlaps` | `weights` |\n|---|---|---|")
    for p in 1, 8, 64, 256:
        steps = 4 * 10**6 // (p + 4) ** 2
        compare(
            f"p={p}",
            *(
                partial(our_step, p, p + K, x, 8, 20 * steps if p > 8 else steps)
                for x in ("overlaps", "weights")
            ),
        )


if __name__ == "__main__":
    main()
