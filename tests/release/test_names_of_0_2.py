"""Stored results of 0.2.0 keep their meaning, though their lines use names such as x and W."""

import json
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import sgdlimit as sl
from sgdlimit.api.studies import definition_and_results
from sgdlimit.figures import equations

from release.names_of_0_2 import ARCHIVE, MODELS, STUDIES

pytestmark = pytest.mark.filterwarnings("ignore:the results in .* are out of date")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(unpacked, filter="data")
    return unpacked


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_opens_whole(name, folder):
    path = folder / "results" / name
    study = sl.load(path).load()
    assert sorted(sl.summary(path).case.values) == sorted(study.children)
    assert len(study.children) == len(STUDIES[name]["cases"])
    joined = sl.dataset(path).load()
    kind, results = definition_and_results(path)
    for result in results:
        name = result.case.identity.name
        np.testing.assert_array_equal(joined.M.sel(case=name), study[name]["sgd"].M)
    assert list(kind.charts(results))
    assert equations.Typesetter().models(replace(x.case, odes=()) for x in results)


@pytest.mark.parametrize("name", MODELS)
def test_the_runs_are_made_again(name, folder):
    runs = xr.Dataset.from_dict(json.loads((folder / "runs.json").read_text())[name])
    again = sl.rebuild(sl.rebuild(runs))  # The second reads the provenance that today's code wrote.
    for array in "Q", "M", *({"x"} & set(runs)):
        assert again[array].dims == runs[array].dims
        is_sampled = array in MODELS[name].get("measures", ())
        np.testing.assert_allclose(again[array], runs[array], atol=1e-3 if is_sampled else 1e-12)
