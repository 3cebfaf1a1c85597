"""What commit 8ba9400 gave, every later version gives. Nothing here may be recorded again.

Its error was a maximum over the records alone, and so is a lower bound of the error over every
step.
"""

import json
import tarfile

import numpy as np
import pandas as pd
import pytest

import sgdlimit as sl

from helpers import BIN, identities, run
from release import calls

RECORDED = json.loads(calls.RECORDED.read_text())
pytestmark = pytest.mark.filterwarnings("ignore:the results in .* are out of date")
# Quadrature may be improved, within the errors that the release stated for it.
QUADRATURE = ("relu", "tanh", "own", "mismatched")


OF_THE_ERROR = ("error", "error_mean", "running_error_mean", "error_quantile")
OF_THE_NOISE = ("Q_std", "M_std", "risk_std")


def assert_same(found, recorded, loose=(), is_new=True):
    """All that was recorded is there. Variables with one of the `loose` words may move by 1e-4."""
    for path, variable in recorded.items():
        assert found[path]["dims"] == variable["dims"], path
        values, expected = np.array(found[path]["values"]), np.array(variable["values"])
        assert values.shape == expected.shape, path
        name = path.rpartition("/")[2]
        # A prediction whose noise was sampled, and is now closed, may move by its stated error.
        stated = path.removesuffix(name) + "std_relative_error"
        if is_new and name in OF_THE_NOISE and found[stated]["values"] < 2e-5:
            atol = 2 * recorded[stated]["values"] * np.abs(expected).max()
            np.testing.assert_allclose(values, expected, rtol=0, atol=atol, err_msg=path)
        elif is_new and name in OF_THE_ERROR:
            assert not (values < expected - 1e-4).any(), path
        elif is_new and name == "distance_mean":  # It is a mean over other sampled paths.
            np.testing.assert_allclose(values, expected, rtol=0.02, err_msg=path)
        elif is_new and name.endswith("_std"):  # It is from shorter steps in time.
            np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-9, err_msg=path)
        elif is_new and name == "std_relative_error":
            assert 0 < values <= 1.01 * expected, path
        elif is_new and name == "error_se":
            assert (values > 0).all()
        elif expected.dtype.kind == "f":
            atol = 1e-4 if any(word in path for word in loose) else 1e-9
            np.testing.assert_allclose(values, expected, rtol=1e-8, atol=atol, err_msg=path)
        else:
            np.testing.assert_array_equal(values, expected, err_msg=path)


def nan_for_infinity(variables):
    def changed(values):
        return np.where(np.isinf(values), np.nan, values) if values.dtype.kind == "f" else values

    return {path: x | {"values": changed(np.array(x["values"]))} for path, x in variables.items()}


def unpacked(folder):
    with tarfile.open(calls.FOLDER) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("released"))


def test_signatures_only_gain_optional_parameters():
    for name, recorded in RECORDED["signatures"].items():
        found = calls.parameters(getattr(sl, name))
        positional = [each for each in recorded if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert [each[0] for each in found[: len(positional)]] == [each[0] for each in positional]
        defaults = {each[0]: each[2] for each in found}
        for parameter, _, default in recorded:
            now = defaults.pop(parameter)
            assert now == default or "empty" in default
        assert not any("empty" in default for default in defaults.values())


def test_streams_and_names():
    assert {name: identities(each) for name, each in calls.SWEEPS.items()} == RECORDED["identities"]
    for settings, recorded in RECORDED["shipped"].values():
        assert recorded.items() <= identities(settings).items()


@pytest.mark.parametrize("name", calls.SWEEPS)
def test_the_same_seed_gives_the_same_run(name):
    loose = ("risk", "ode", "distance", "error") if name.startswith(QUADRATURE) else ()
    found = calls.plain(sl.sweep(**calls.SWEEPS[name], progress=False))
    assert_same(found, RECORDED["sweeps"][name], loose)


@pytest.mark.parametrize("name", RECORDED["calls"])
def test_a_call_of_each_function(name, released):
    found, recorded = calls.calls(released)[name](), RECORDED["calls"][name]
    if name == "required_dimension":  # It comes from other sampled paths.
        assert found["d"]["values"] == pytest.approx(recorded["d"]["values"], rel=0.04)
    else:  # The other calls read the released store.
        assert_same(found, recorded, is_new=name in ("compare", "fluctuations", "sweep"))


def test_every_released_name_is_still_exported():
    assert set(RECORDED["signatures"]) <= set(sl.__all__)


@pytest.mark.parametrize("name", RECORDED["stores"])
def test_stores_open_whole(name, released):
    np.testing.assert_equal(
        calls.plain(sl.load(released / "results" / name)), RECORDED["stores"][name]
    )


@pytest.mark.slow
def test_the_old_config_gives_the_old_files(tmp_path):
    work = unpacked(tmp_path)
    old = (work / "results").rename(work / "old")
    run([BIN / "sgdlimit", "run"], cwd=work)
    for file in old.rglob("*"):
        assert file.name.startswith(".") or (work / "results" / file.relative_to(old)).exists()
    for name, recorded in RECORDED["stores"].items():
        before, now = old / name, work / "results" / name
        # The release wrote NaN where a run has diverged, and its own σ's ODE is from quadrature.
        loose = ("risk", "ode", "distance", "error") if name == "mixed" else ("solver_error",)
        assert_same(nan_for_infinity(calls.plain(sl.load(now))), nan_for_infinity(recorded), loose)
        tables = [pd.read_csv(each / "cases.csv").replace(np.inf, np.nan) for each in (now, before)]
        assert not (tables[0].error_mean < tables[1].error_mean - 1e-4).any()
        # `solver_error` is an estimate from above.
        columns = [x for x in tables[1] if "error" not in x or x == "error_max_of_mean"]
        atol = 1e-4 if name == "mixed" else 1e-8
        pd.testing.assert_frame_equal(*(x[columns] for x in tables), rtol=1e-9, atol=atol)
        claims = {each["name"]: each for each in json.loads((now / "claims.json").read_text())}
        for claim in json.loads((before / "claims.json").read_text()):
            assert set(claim) <= set(claims[claim["name"]])
            assert claims[claim["name"]]["verdict"] == claim["verdict"]
            if "exponent" not in claim["name"] and "control" not in claim["name"]:
                assert claims[claim["name"]]["estimate"] == pytest.approx(claim["estimate"])
