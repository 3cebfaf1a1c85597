"""Opening a store: an old one, a new one, a damaged one and one from the future."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.storage import provenance, variables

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


def test_a_study_with_one_start_is_not_selected_by_another_of_its_name():
    start = {"name": "span", "draw": 3}
    study = sl.sweep(d=8, gamma=1, seeds=2, records=3, start=start, progress=False)
    for same in "span", sl.Start(**start):
        assert len(sl.select(study, start=same).children) == 1
    for other in sl.Start("span"), sl.Start("span", draw=5):
        with pytest.raises(ValueError, match="no case has start"):
            sl.select(study, start=other)


def test_a_missing_value_is_refused_among_numbers_and_text():
    table = {"t": [0, 1], "value": [0.1, 0.2]}
    model = {"equations": "decay = rate", "parameters": {"rate": [0.1, table]}}
    study = sl.sweep(d=8, gamma=1, seeds=2, records=3, progress=False, **model)
    with pytest.raises(ValueError, match=r"no case has rate = 2; those left have \[0.1, '"):
        sl.select(study, rate=2)


def test_a_list_of_times_is_selected_where_times_repeat():
    dataset = variables.dataset({"time": [0.0, 0.0, 0.5, 1.0], "risk": [4, 4, 2, 1]}, {})
    assert dataset.risk.sel(time=[1, 0]).values.tolist() == [1, 4]
    assert dataset.risk.sel(time=dataset.time < 1).values.tolist() == [4, 4, 2]
    assert dataset.risk.sel(time=slice(0.5, 1)).values.tolist() == [2, 1]


def test_an_editors_lock_file_is_no_part_of_the_source(tmp_path):
    (folder := tmp_path / "storage").mkdir()
    copy = shutil.copy(provenance.__file__, folder)
    before = runpy.run_path(copy)["SOURCE_HASH"]
    (folder / ".#provenance.py").symlink_to("user@host.1234")
    assert runpy.run_path(copy)["SOURCE_HASH"] == before
