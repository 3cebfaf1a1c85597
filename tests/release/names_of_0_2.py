"""Results of version 0.2.0 whose lines use names or forms that the language on vectors now has.

This file made the archive, with commit 933125f installed. The archive is never made again.
"""

from pathlib import Path

import sgdlimit as sl

from release.archives import record

ARCHIVE = Path(__file__).with_name("933125f-names.tar.gz")

MODELS = {
    "x": {"equations": "x = h/2 + 0.1; f = mean(sigma(x))", "measures": ["x"]},
    "constant_x": {"equations": "x = [1, 2]; f = mean(sigma(x*h))"},
    "variable_x": {"equations": "x(0) = [0.3, -0.2]; f = mean(sigma(h + x)); dx = -grad(loss, x)"},
    "parameter_x": {"equations": "f = mean(sigma(h + x))", "parameters": {"x": 0.2}},
    "W": {"equations": "W = [1, -0.5]; W_star = 2*z1; f = mean(W*sigma(h)); y0 = sigma(W_star)"},
    "P_and_d": {"equations": "P = sigma(h); d = mean(P) - y; loss = d^2/2"},
    "dW": {"equations": "dW = -gamma*grad(loss, h); dw = dW/2"},
    "dW_in_a_loss": {"equations": "dW = y - f; loss = dW^2"},
    "functions": {"equations": "input = h/2; outer = sigma(input); trace = mean(outer); f = trace"},
    "overlap_in_dw": {"equations": "dw = -gamma*grad(loss, h)*(1 + M[0, 0])"},
    "mixture": {"equations": "c = 2*bernoulli(0.5) - 1; shift = [c]; scale = 0.5; y0 = c"},
    "loss_in_M": {"equations": "loss = (y - f)^2/2 + M[0, 0]^2"},
    "loss_in_Q": {"equations": "f = mean(sigma(h/sqrt(Q[1, 1])))", "measures": ["loss"]},
}
_SIZES = {"p": 2, "k": 1, "gamma": 1}
_SMALL = _SIZES | {"kind": "sweep", "d": 64, "seeds": 2, "records": 3, "horizon": 0.25}
STUDIES = {
    layout: _SMALL | {"layout": layout, "cases": cases}
    for layout, cases in {
        "cases": list(MODELS.values()),
        "grid": [MODELS[name] for name in ("variable_x", "W", "loss_in_Q")],
    }.items()
}


def _simulated(keys):
    return sl.simulate(sl.Model(**_SIZES, **keys), d=64, alpha=[0, 1], seeds=2)


if __name__ == "__main__":
    record(
        ARCHIVE,
        STUDIES,
        runs={name: _simulated(keys) for name, keys in MODELS.items()},
        paths=["runs.json", *(f"results/{study}" for study in STUDIES)],
        is_left_out=lambda path: path.name in ("figures", ".work"),
    )
