"""Rate studies of random combinations of options. The theory is true of every one.

`python tests/random_models.py FIRST STOP` runs those of these numbers at their default sizes, and
counts the verdicts.
"""

import sys
import time
from collections import Counter

import numpy as np

import sgdlimit as sl

# Each option is set with this probability, to one of these values.
OPTIONS = {
    "activation": (0.7, ["relu", "tanh", "linear", "softplus", "square", "max(x, 0.2*x)", "gelu"]),
    "teacher_activation": (0.15, ["erf", "relu", "tanh", "sign"]),
    "batch": (0.3, [2, 4, 16]),
    "momentum": (0.3, [0.3, 0.6, 0.9]),
    "schedule": (0.3, ["1/(1 + t)", "1 + sin(3*alpha)/2", "1 - 0.8*step(t - 1)", "min(1, 2*t)"]),
    "spherical": (0.3, [True]),
    "readout": (0.3, ["sum", "sqrt"]),
    "weight_decay": (0.25, [0.01, 0.1]),
    "gamma_second": (0.25, [0.2, 1]),
    "spectrum": (0.2, [[0.2, 1.8], {"values": [4, 0.5], "shares": [1, 6]}]),
    "loss": (0.1, ["correlation"]),
    "inputs": (0.1, ["rademacher", "uniform"]),
    "start": (0.15, ["span"]),
}


def settings(number):
    """The keys of a study, with no sizes."""
    draws = np.random.RandomState(number)

    def one_of(values):
        return values[draws.randint(len(values))]

    found = {"p": one_of([1, 2, 3, 4]), "k": one_of([1, 2]), "noise": one_of([0, 0.01, 0.1])}
    found["gamma_eff"] = one_of([1 / 16, 1 / 4, 1 / 2])
    for name, (probability, values) in OPTIONS.items():
        if draws.rand() < probability:
            found[name] = one_of(values)
    if draws.rand() < 0.15:
        found["teacher_second"] = [1.5, -0.7][: found["k"]]
    if found.get("activation") == "square":  # It blows up at the others.
        found["gamma_eff"] /= 16
    return found


def claims(keys):
    return sl.refit(sl.sweep(kind="rate", progress=False, **keys)).to_pandas()


def main(first, stop):
    counts = Counter()
    for number in range(first, stop):
        began, found = time.monotonic(), claims(settings(number))
        print(f"{number}: {settings(number)}, {time.monotonic() - began:.0f} s")
        for name, claim in found.iterrows():
            counts[name, claim.verdict] += 1
            if claim.verdict != ("refuted" if claim.control else "confirmed"):
                print(f"    {name}: {claim.estimate:.3f} {claim.verdict}, {claim.reason}")
        sys.stdout.flush()
    for (name, verdict), count in sorted(counts.items()):
        print(f"{name} {verdict}: {count}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
