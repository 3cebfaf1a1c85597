"""A study as one Dataset, in both layouts."""

import json
import pickle
import shutil
import sys
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr

import sgdlimit as sl
from sgdlimit.config import canonical
from sgdlimit.execution import staleness
from sgdlimit.storage import checksums, grid, groups, store, views

from helpers import ROOT, in_this_process, run

SMALL = {"seeds": 10, "keep": 3, "records": 9, "horizon": 1, "noise": 0.1}
STUDIES = {
    "ragged": {"d": [5, 47], "p": [1, 3], "k": [1, 2], "gamma": [1.1, "8/d"]},
    "own_odes": {"d": 9, "p": 2, "gamma": 1, "start": ["fixed", "random"], "gamma_second": [0, 1]},
    "holes": {"kind": "rate", "p": 1, "gamma_eff": [1 / 16, 1], "dt": [2**-7, 2**-6, 2**-4]},
    "listed": {
        "gamma": 1,
        "cases": [{"d": 20, "spectrum": [1, 2]}, {"d": 30, "spectrum": [1, 2, 3], "p": 1}],
        "bands": True,
        "observables": {"size": "trace(Q)"},
    },
    "lines": {
        "d": [6, 9],
        "p": 2,
        "gamma": 1,
        "equations": "b(0) = 0*ones(p); f = mean(sigma(h + b)); db = -gamma*grad(loss, b)",
        "measures": ["loss"],
    },
    "one": {"d": 6, "p": 1, "gamma": 1e5},
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A study's folders in the two layouts, by its name."""
    made = {}

    def folders(name):
        if name not in made:
            with pytest.MonkeyPatch.context() as patch:
                top = tmp_path_factory.mktemp(name)
                made[name] = [
                    in_this_process(top, layout, SMALL | STUDIES[name] | {"layout": layout}, patch)[
                        0
                    ]
                    for layout in ("grid", "cases")
                ]
        return made[name]

    return folders


def assert_identical(first, second):
    """But for the study's settings, which name the layout."""
    xr.testing.assert_identical(first.drop_attrs(deep=False), second.drop_attrs(deep=False))


@pytest.mark.parametrize("name", STUDIES)
def test_both_layouts_give_the_same(name, stored):
    as_grid, as_cases = stored(name)
    first, second = sl.load(as_grid), sl.load(as_cases)
    assert set(first.children) == set(second.children)
    for case in first.children:
        xr.testing.assert_identical(first[case], second[case])
    whole = sl.dataset(as_grid).load()
    assert_identical(whole, sl.dataset(second))
    assert_identical(whole, sl.dataset(pickle.loads(pickle.dumps(first))))
    assert_identical(whole, xr.open_zarr(as_grid / "trajectories.zarr"))
    for file in "cases.csv", "claims.json":
        assert (as_grid / file).read_bytes() == (as_cases / file).read_bytes()
    assert sl.summary(as_grid).identical(sl.summary(second))


def test_each_cell_is_the_run_that_compare_gives(stored):
    dataset = sl.dataset(stored("ragged")[0])
    assert dataset.Q.dims == ("k", "p", "gamma", "d", "seed", "record", "student", "student2")
    assert dataset.nominal_time.values.tolist() == np.linspace(0, 1, 9).tolist()
    for k, p, gamma, d in (1, 1, "8·d^-1", 5), (2, 1, "1.1", 5), (1, 3, "1.1", 47):
        cell = dataset.sel(k=k, p=p, gamma=gamma, d=d).load()
        model = sl.Model(p=p, k=k, gamma=cell.gamma_value.item(), noise=0.1)
        both = sl.compare(model, d=d, t=cell.nominal_time, seeds=10)
        for name in "risk", "error", "risk_ode", "time", "step", "alpha":
            np.testing.assert_array_equal(cell[name], both[name])
        np.testing.assert_array_equal(cell.M[:3, :, :p, :k], both.M[:3])
        assert cell.M.count() == both.M[:3].size


def test_arithmetic_across_cases_loses_no_record(stored):
    risk = sl.dataset(stored("ragged")[1]).risk.sel(k=2, p=3)
    gap = risk.sel(d=5) - risk.sel(d=47)
    assert gap.sizes["record"] == 9
    assert gap.notnull().all()
    assert "nominal_time" in gap.coords


def test_a_grid_of_dt_has_nan_where_it_has_no_case(stored):
    dataset = sl.dataset(stored("holes")[0])
    assert dataset.dt.values.tolist() == [2**-7, 2**-6, 2**-4]
    np.testing.assert_array_equal(dataset.d, [[8, 4, np.nan], [128, 64, 16]])
    np.testing.assert_array_equal(dataset.error.isnull().all("seed"), dataset.d.isnull())
    assert sl.refit(stored("holes")[0]).identical(sl.refit(stored("holes")[1]))


def test_a_selection_is_a_smaller_dataset(stored):
    for folder in stored("ragged"):
        some = sl.dataset(sl.select(folder, p=3, k=2, d=47))
        assert some.error.dims == ("gamma", "seed")
        np.testing.assert_array_equal(some.error, sl.dataset(folder).error.sel(p=3, k=2, d=47))
        case = next(iter(sl.load(folder, p=3, k=2, d=47).children.values()))
        np.testing.assert_array_equal(sl.rebuild(case).Q, case["sgd"].Q)


def test_large_cases_are_written_and_read_some_seeds_at_a_time(stored, tmp_path, monkeypatch):
    for module in grid, groups:
        monkeypatch.setattr(module, "MAX_CHUNK_BYTES", 8 * 20)
    monkeypatch.setattr(grid, "MAX_TILE_BYTES", 1)
    monkeypatch.setattr(views, "MAX_CHUNK_BYTES", 8 * 40)
    settings = SMALL | STUDIES["own_odes"] | {"gamma_second": 0}
    expected = sl.dataset(stored("own_odes")[0]).sel(gamma_second=0)
    for layout in "cases", "grid":
        folder, _ = in_this_process(tmp_path, layout, settings | {"layout": layout}, monkeypatch)
        dataset = sl.dataset(sl.load(folder))
        assert len(dataset.risk.chunksizes["seed"]) > 1
        for name in "risk", "Q", "M_ode", "error":
            np.testing.assert_array_equal(dataset[name], expected[name])


def test_values_are_read_only_when_used_and_damage_is_noticed(stored, tmp_path):
    for folder, chunks in zip(stored("own_odes"), ["Q/c*", "*/sgd/Q/c*"], strict=True):
        copy = shutil.copytree(folder / "trajectories.zarr", tmp_path / folder.name)
        for chunk in copy.glob(chunks):
            chunk.unlink()
        dataset = sl.dataset(copy)
        assert dataset.error.notnull().all()
        with pytest.raises(ValueError, match="damaged or missing"):
            dataset.Q.load()


def test_the_files_of_format_1_are_what_zarr_would_write(stored, tmp_path):
    ours = stored("own_odes")[1] / "trajectories.zarr"
    copy = shutil.copytree(ours, tmp_path / "s.zarr", ignore=shutil.ignore_patterns(".*"))
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(copy)
    assert json.loads((copy / "zarr.json").read_text()) == json.loads(
        (ours / "zarr.json").read_text()
    )
    for file in ours.glob("*/**/zarr.json"):
        if (node := json.loads(file.read_text()))["node_type"] == "array":
            array = zarr.create_array(
                {},
                shape=node["shape"],
                chunks=node["chunk_grid"]["configuration"]["chunk_shape"],
                dimension_names=node.get("dimension_names"),
                attributes=node["attributes"],
                **grid.storage_options(np.dtype(node["data_type"])),
            )
            assert node == json.loads(json.dumps(array.metadata.to_dict()))


@pytest.mark.parametrize("dtype", [float, int, bool])
def test_an_array_of_format_1_is_read_as_zarr_wrote_it(dtype, tmp_path):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 9, (7, 5, 4)).astype(dtype)
    values[3:6, :2] = groups.fill_value(values.dtype)  # These chunks get no file.
    options = grid.storage_options(values.dtype)
    root = zarr.create_group(tmp_path)
    root.create_array("x", shape=values.shape, chunks=(3, 2, 3), **options)[...] = values
    checksums.write(tmp_path)
    metadata = json.loads((tmp_path / "x/zarr.json").read_text())
    array = groups.StoredArray(checksums.VerifiedFiles(tmp_path, {}), "x", metadata)
    choices = [0, 3, -1, np.int64(2), *np.s_[:, 1:, :3, 2:99, 1::2, 3:3, 4:2]]
    for _ in range(200):
        key = [choices[i] for i in rng.integers(len(choices), size=rng.integers(4))]
        if rng.random() < 0.5:
            key.insert(rng.integers(len(key) + 1), ...)
        np.testing.assert_array_equal(array[*key], values[*key], strict=True)


def test_a_store_that_xarray_saved_anew_is_current_and_has_the_same_arrays(stored, tmp_path):
    folder = stored("own_odes")[1]
    study = canonical.read(folder / "settings.json")
    with warnings.catch_warnings(action="ignore"):
        sl.load(folder).to_zarr(tmp_path / "trajectories.zarr")
    assert staleness.store_is_current(tmp_path, study)
    ours, copy = store.StoredStudy(folder), store.StoredStudy(tmp_path)
    for name in (case.identity.name for case in study.cases):
        for path, array in ours.arrays(name).items():
            np.testing.assert_array_equal(copy.arrays(name)[path][...], array[...])


def test_files_for_a_colleague_need_no_sgdlimit(stored, tmp_path):
    for name, layout in ("ragged", 0), ("holes", 1):
        dataset = sl.dataset(stored(name)[layout])
        dataset.to_netcdf(tmp_path / f"{name}.nc")
        xr.testing.assert_identical(xr.load_dataset(tmp_path / f"{name}.nc"), dataset)
    assert len(dataset.error.to_dataframe()) == 2 * 3 * 10
    assert len(sl.dataset(stored("one")[0]).to_dataframe()) > 0
    script = (
        "import sys, warnings, xarray, zarr; sys.modules['sgdlimit'] = None\n"
        "warnings.simplefilter('error')\n"
        "print(xarray.load_dataset(sys.argv[1]).error.equals(xarray.open_zarr(sys.argv[2]).error))"
    )
    files = tmp_path / "ragged.nc", stored("ragged")[0] / "trajectories.zarr"
    assert run([sys.executable, "-c", script, *files]).stdout == "True\n"


@pytest.mark.parametrize("version", [1, 2])
def test_each_released_format_gives_its_dataset(version):
    dataset = sl.dataset(ROOT / f"tests/data/format-{version}.zarr")
    expected = [0.1132189030529734, 0.056202194497900176]
    np.testing.assert_allclose(dataset.error.mean("seed"), expected, rtol=1e-9)
    assert dataset.step.sel(d=64).values.tolist() == [0, 64, 128]
