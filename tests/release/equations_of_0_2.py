"""Results of version 0.2.0 whose lines are now refused, or whose step has changed.

This file made the archive, with commit 933125f installed. The archive is never made again.
"""

from pathlib import Path

import sgdlimit as sl

from release.archives import record

ARCHIVE = Path(__file__).with_name("933125f.tar.gz")

_NORMALISED = "f = mean(sigma(h/sqrt(norm2)))"
_BIAS = "b(0) = 0; f = mean(sigma(h + b)); db = -gamma*grad(loss, b)"
# Each model's keys, by whether today's step is the one that was run.
SAME_STEP = {
    "scheduled_bias": {"equations": _BIAS, "schedule": "1/(1 + alpha)"},
    "oja": {"equations": "dw = gamma*h; decay = gamma*h^2", "momentum": 0.5},
    "overlap": {"equations": "f = mean(sigma(h/sqrt(Q[0, 0])))"},
    "own_decay": {"equations": f"{_NORMALISED}; decay = 0.1"},
    "leaky": {"activation": "max(x, 0.2*x)"},
}
OTHER_STEP = {
    "normalised": {"equations": _NORMALISED},
    "normalised_momentum": {"equations": _NORMALISED, "momentum": 0.5},
    "elu": {"activation": "relu(x) + exp(min(x, 0)) - 1", "start": {"Q": 0, "M": 0}},
    "kink": {"equations": "b(0) = 0; db = -grad(max(b, 0) + log(1 + exp(-abs(b))), b)"},
    "underflow": {"equations": "u(0) = 1; du = grad(log(sigmoid(-1000*u)), u)/1e4"},
}
_SIZES = {"p": 1, "k": 1, "gamma": 1}
_SMALL = _SIZES | {"d": 64, "seeds": 4, "records": 3, "horizon": 0.5}
STUDIES = {
    "rate": _SMALL | SAME_STEP["scheduled_bias"] | {"kind": "rate", "d": [64, 256]},
    "cases": _SMALL | {"kind": "sweep", "cases": [*SAME_STEP.values(), *OTHER_STEP.values()]},
    "grid": _SMALL
    | {"kind": "sweep", "layout": "grid", "equations": [_NORMALISED, _BIAS], "schedule": "1 + t"},
    "fluctuations": {"p": 1, "k": 1, "gamma_eff": 1}
    | SAME_STEP["scheduled_bias"]
    | {"kind": "fluctuations", "dt": 2**-9, "seeds": 16, "records": 3, "horizon": 0.1}
    | {"long_horizon": 0.5, "bias_seeds": 16, "bias_dt": [2**-6, 2**-5]},
    "passage": _SMALL | SAME_STEP["overlap"] | {"kind": "passage", "of": "M[0,0]", "above": 0.3},
}


def _simulated(keys):
    keys = _SIZES | keys
    start = sl.Overlaps(**keys.pop("start")) if "start" in keys else "fixed"
    return sl.simulate(sl.Model(**keys), start, d=64, alpha=[0, 0.5, 1], seeds=2)


if __name__ == "__main__":
    record(
        ARCHIVE,
        STUDIES,
        runs={name: _simulated(keys) for name, keys in (SAME_STEP | OTHER_STEP).items()},
        paths=["config.yaml", "runs.json", "results"],
        is_left_out=lambda path: path.suffix in (".png", ".pdf", ".svg", ".html"),
    )
