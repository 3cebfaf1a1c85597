"""Opening a store: an old one, a new one, a damaged one and one from the future."""

import json
import shutil
import sys

import numpy as np
import pytest

import sgdlimit as sl

from helpers import ROOT, in_this_process, run

# Every later version must open this. Its study's settings are in its provenance.
FORMAT_1 = ROOT / "tests/data/format-1.zarr"


def test_format_1_opens_whole():
    study = sl.load(FORMAT_1)
    (case,) = sl.load(FORMAT_1, d=64).children.values()
    assert set(case.children) == {
        "sgd",
        "runs",
        "ode",
        "ode_no_variance",
        "ode_doubled",
        "prediction",
    }
    assert case["sgd"].Q.shape == (2, 3, 2, 2)
    assert case.step.values.tolist() == [0, 64, 128]
    np.testing.assert_allclose(
        sl.summary(study).error_mean, [0.1132189030529734, 0.056202194497900176], rtol=1e-12
    )
    np.testing.assert_allclose(
        sl.refit(study).estimate.sel(claim="exponent_d"), -0.5052082410695105, rtol=1e-9
    )


@pytest.mark.parametrize("layout", ["cases", "grid"])
def test_xarray_alone_opens_a_new_store_with_no_warning(layout, tmp_path, monkeypatch):
    study = {"d": [8, 16], "gamma": 1, "seeds": 2, "records": 3, "layout": layout}
    folder, _ = in_this_process(tmp_path, "s", study, monkeypatch)
    script = (
        "import sys, warnings, xarray, zarr; sys.modules['sgdlimit'] = None\n"
        "warnings.simplefilter('error')\n"
        "tree = xarray.open_datatree(sys.argv[1]).load()\n"
        "print(all(v.attrs['long_name'] for n in tree.subtree for v in n.variables.values()))"
    )
    assert run([sys.executable, "-c", script, folder / "trajectories.zarr"]).stdout == "True\n"


@pytest.mark.parametrize("decay", [{"weight_decay": 0.5}, {"equations": "decay = 0.5"}])
def test_a_key_and_its_line_allow_an_observable_the_same_names(decay):
    """Only calls return an array named `reached`, so a study's observable may have that name."""
    study = {"d": 8, "gamma": 1, "seeds": 2, "records": 3, "progress": False} | decay
    (case,) = sl.sweep(**study, observables={"reached": "trace(Q)"}).children.values()
    assert case["runs"].reached.dims == ("seed", "time")
    with pytest.raises(ValueError, match="results use the name risk"):
        sl.sweep(**study, observables={"risk": "trace(Q)"})


def test_loading_is_lazy(tmp_path):
    copy = shutil.copytree(FORMAT_1, tmp_path / "s.zarr")
    for chunk in copy.glob("*/sgd/Q/c*"):
        chunk.write_bytes(b"broken")
    case = next(iter(sl.load(copy).children.values()))
    with pytest.raises(RuntimeError, match="sgd/Q"):
        case["sgd"].Q.load()


def test_a_newer_format_gets_a_clear_message(tmp_path):
    file = shutil.copytree(FORMAT_1, tmp_path / "s.zarr") / "zarr.json"
    metadata = json.loads(file.read_text())
    metadata["attributes"]["format_version"] = 99
    file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade sgdlimit"):
        sl.load(file.parent)


def test_a_folder_without_a_store_gets_a_clear_message(tmp_path):
    with pytest.raises(ValueError, match="neither a finished study's folder"):
        sl.load(tmp_path)
