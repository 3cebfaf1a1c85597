"""Any config text, and any argument, gives a result or our own error."""

import contextlib
import fractions
import json
import traceback
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import sgdlimit as sl
from sgdlimit import studies
from sgdlimit.config import schema
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.config.schema import Limits
from sgdlimit.config.yamlfile import ConfigError

from helpers import ROOT

WORDS = [
    *["0", "1", "2", "3", "16", "-1", "0.5", "1e-300", "5e-324", "1e15", "1e99", "1e308", "1e999"],
    *["2^-12", "2^9999", "1/0", "d", "d^50", "1e300*d^50", "1e-300/d^50", "8*d^-1/2", "nan"],
    *["", "~", "null", "yes", "Erf", "relu", "square", "random", "span", "weights", "cuda", "log"],
    *["x.py", "~nouser/x", "é", "'\\0'", "!!binary x", "&a 1", "*a", "<<", "[]", "{}", "[[1]]"],
    *["{Q: 1, M: 0}", "{name: span, P: [[1, 2], [2, 1]]}", "{name: fixed, P: 0}", "{source: 1}"],
    *["{from: 1, to: 9, count: 3}", "{from: 1e-99, to: 1e99, factor: 1e50}", "{1: 2}", "slurm"],
    *["z1*z2", "logistic", "{exponent: 2}", "{eigenvalues: x.txt}", "M", "'M[0,9]'", "[[[1]]]"],
    *["{alpha: [0, 1], value: [1, 0]}", "{t: 0, value: []}", "{c: {t: 0, value: 1}}"],
]
WORD = st.sampled_from(WORDS)
VALUES = WORD | st.lists(WORD, min_size=2, max_size=3).map(lambda x: f"[{', '.join(x)}]")


def lines(model, indent):
    entries = st.dictionaries(st.sampled_from(list(model.model_fields)), VALUES, max_size=2)
    return entries.map(lambda x: "".join(f"{' ' * indent}{key}: {x[key]}\n" for key in x))


@st.composite
def configs(draw):
    kind = draw(st.sampled_from(studies.KINDS))
    grid = ", d: 32, gamma: 1" if kind in ("sweep", "floors", "passage") else ""
    grid += ", below: 0.1" if kind == "passage" else ""
    text = f"studies:\n  s:\n    <<: {{kind: {kind}{grid}}}\n{draw(lines(studies.find(kind), 4))}"
    if draw(st.integers(0, 4)) == 4:
        text += f"cache: {draw(VALUES)}\n"
        text += f"cluster:\n{draw(lines(ClusterSettings, 2))}limits:\n{draw(lines(Limits, 2))}"
    return text


@st.composite
def mangled(draw):
    text = draw(configs())
    at, cut = draw(st.integers(0, len(text))), draw(st.integers(0, 5))
    inserted = draw(st.text("[]{}:,-?&*!|>#%'\"\\ \t\n\r\0\x85\ufeffa1", max_size=4) | st.text())
    return text[:at] + inserted + text[at + cut :]


@settings(max_examples=600)
@given(text=configs() | mangled())
def test_any_config_text(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.yaml"
    file.write_bytes(text.encode())
    with contextlib.suppress(ConfigError):
        for study in schema.load([file]).studies.values():
            again = studies.parse(json.loads(json.dumps(study.stored_settings(), allow_nan=False)))
            assert again.stored_settings() == study.stored_settings()


def nested(levels):
    value = [1.0] * 9
    for _ in range(levels):
        value = [value] * 9
    return value


CYCLE = []
CYCLE.append(CYCLE)
MODEL = sl.Model(p=2, k=1, gamma=1)
STORE = ROOT / "tests/data/format-1.zarr"
ODD = [
    *[
        None,
        True,
        0,
        -1,
        2,
        0.5,
        1e300,
        10**9,
        10**400,
        np.nan,
        np.inf,
        1j,
        fractions.Fraction(1, 2),
    ],
    *["", "Erf", "random", "\0", "~nouser", "x" * 5000, b"erf", Path("nowhere"), object(), len],
    *[np.float32(2), np.int8(2), np.array(2), np.array("a"), np.ones((2, 2)), np.ones(0), [], {}],
    *[[2, 1], [None], [[1], [1, 2]], {1: 2}, {2}, {"source": 1}, range(10**18), range(10**30)],
    *[nested(12), CYCLE, np.broadcast_to(1.0, 10**12), np.datetime64("2020"), xr.DataArray([1, 2])],
    *[xr.Dataset(), xr.DataTree(), MODEL, sl.Model(p=10**9, k=10**9, gamma=1e-9), sl.Start("span")],
    *[sl.Overlaps(1, 0), sl.Schedule(t=0, value=1), {"t": [0], "value": "a"}, {"gamma": None}],
]


@pytest.fixture(scope="module")
def calls():
    """For each function, arguments with which it works."""
    study, both = sl.load(STORE, d=16), sl.compare(MODEL, d=8, t=[0, 1])
    single = sl.Model(p=1, k=1, gamma=1)
    points = sl.fixed_points(single, over={"gamma": [1, 2]}, guesses=1)
    one = {"model": MODEL, "start": "fixed"}
    runs = one | {"d": 8, "t": [0, 0.1], "seeds": 1}
    variants = dict.fromkeys(
        ["teacher_activation", "teacher_second", "spectrum", "target", "schedule"]
    )
    variants |= {"activation": "erf", "gamma_second": 0, "weight_decay": 0, "inputs": "gaussian"}
    grid = {"kind": "sweep", "d": 8, "gamma": 1, "p": 2, "k": 1, "horizon": 0.1, "start": "fixed"}
    return {
        "Model": {"p": 2, "k": 1, "gamma": 1, "noise": 0} | variants,
        "Overlaps": {"Q": [[1]], "M": [[0]], "P": None, "a": None},
        "Start": {"name": "span", "P": None, "draw": 0},
        "Spectrum": {"values": [1, 2], "shares": None},
        "first_passage": one | {"d": 8, "of": "risk", "below": 0.1, "above": None, "horizon": 0.1},
        "Activation": {"sigma": np.sin, "derivative": np.cos},
        "Weights": {"student": [[1.0]], "teacher": [[1.0]], "a": None},
        "extend": {"run": both, "t": [2], "alpha": None},
        "measure": {"result": both, "other_model": MODEL},
        "dataset": {"study": study},
        "drift": one | {"limit": None},
        "integrate": runs | {"limit": None},
        "simulate": runs
        | {"engine": "auto", "device": "cpu", "weights": False, "diffusion_step": None},
        "compare": runs | {"engine": "auto", "device": "cpu", "observables": None, "runs": None},
        "fluctuations": one | {"t": [0]},
        "required_dimension": one | {"horizon": 1e-3, "error": 0.1, "probability": 0.9},
        "derive": {"model": MODEL},
        "fixed_point": {"model": MODEL, "guess": "plateau", "limit": None},
        "fixed_points": {"model": single, "start": "random", "over": None, "guesses": 1},
        "branches": {"points": points, "y": "risk", "ax": None},
        "optimize": one
        | {"alpha": 0.1, "over": {"schedule": (0, 1)}, "pieces": 1, "measure": "risk"},
        "Schedule": {"alpha": [0, 1], "t": None, "value": [1, 2]},
        "sweep": grid
        | variants
        | {
            "client": None,
            "progress": False,
            "limits": None,
            "records": 2,
            "cases": None,
            "observables": None,
        },
        "load": {"path": STORE, "d": 16},
        "select": {
            "study": study,
            "d": 16,
            "noise": 0.01,
            "teacher_second": None,
            "start": "fixed",
        },
        "model_of": {"study": study, "d": 16},
        "summary": {"study": study, "horizon": None},
        "refit": {"study": sl.load(STORE), "horizon": None},
        "rebuild": {"run": both, "seeds": None},
        "overlay": {
            "both": both,
            "y": "M",
            "x": "time",
            "log": "y",
            "ax": None,
            "runs": 0,
            "quantiles": None,
            "label": None,
            "color": None,
        },
        "heatmaps": {"overlaps": both, "axes": None},
        "plot": {"study": study, "figure": "constant", "axes": None},
    }


@pytest.mark.filterwarnings("ignore::UserWarning:.*test_any_input")  # Our own warnings.
@pytest.mark.parametrize("name", sl.__all__)
@settings(max_examples=30)
@given(data=st.data())
def test_any_argument(name, calls, data):
    keys = st.sampled_from(list(calls[name]))
    odd = data.draw(st.dictionaries(keys, st.integers(0, len(ODD) - 1), min_size=1, max_size=2))
    assert_result_or_our_error(name, calls[name] | {key: ODD[odd[key]] for key in odd})


def assert_result_or_our_error(name, arguments):
    try:
        getattr(sl, name)(**arguments)
    except ValueError as error:
        raised_at = traceback.extract_tb(error.__traceback__)[-1]
        if not (
            Path(sl.__file__).parent in Path(raised_at.filename).parents and len(str(error)) < 2000
        ):
            raise
        if not raised_at.line.startswith("raise"):  # A library's error, from its compiled code.
            raise
    finally:
        plt.close("all")
