"""Stored results of 0.2.0 open whole, and are run again only if their step is the same today."""

import json
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import sgdlimit as sl
from sgdlimit.api.studies import definition_and_results
from sgdlimit.figures import equations, methods

from release.equations_of_0_2 import ARCHIVE, OTHER_STEP, SAME_STEP, STUDIES

pytestmark = pytest.mark.filterwarnings("ignore:the results in .* are out of date")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(unpacked, filter="data")
    return unpacked


def stored(folder, name):
    """That model's result of simulate, and its case of a study."""
    runs = xr.Dataset.from_dict(json.loads((folder / "runs.json").read_text())[name])
    study = sl.load(folder / "results" / "cases")
    place = [*SAME_STEP, *OTHER_STEP].index(name)
    return runs, study[list(json.loads(study.attrs["cases"]))[place]]


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_opens_whole(name, folder):
    path = folder / "results" / name
    study = sl.load(path).load()
    assert sorted(sl.summary(path).case.values) == sorted(study.children)
    assert np.isfinite(sl.dataset(path).load().risk).any()
    kind, results = definition_and_results(path)
    assert list(kind.charts(results))
    text = methods.paragraph(results, False, json.loads(study.attrs["provenance"]))
    assert text.endswith("computed with sgdlimit 0.2.0.")
    for words in "grad(loss, norm2)", "closed form", "Sobol", "series":
        assert words not in text
    assert equations.Typesetter().models(replace(x.case, odes=()) for x in results)
    if claims := json.loads((path / "claims.json").read_text()):
        assert {claim["name"] for claim in claims} <= set(sl.refit(path).claim.values)


@pytest.mark.parametrize("name", SAME_STEP)
def test_a_step_that_is_the_same_is_run_again(name, folder):
    runs, case = stored(folder, name)
    np.testing.assert_allclose(sl.rebuild(case).Q, case["sgd"].Q, rtol=1e-9)
    longer = sl.extend(runs, alpha=2)
    np.testing.assert_allclose(longer.M[:, :3], runs.M, rtol=1e-9)
    np.testing.assert_array_equal(sl.rebuild(longer).M, longer.M)


@pytest.mark.parametrize("name", OTHER_STEP)
def test_a_step_that_has_changed_is_refused(name, folder):
    runs, case = stored(folder, name)
    for call in lambda: sl.rebuild(runs), lambda: sl.rebuild(case), lambda: sl.extend(runs, t=9):
        with pytest.raises(ValueError, match=r"step (has|may have) changed"):
            call()


@pytest.mark.parametrize("name", ["normalised", "kink"])
def test_today_s_result_of_such_a_model_is_run_again(name):
    runs = sl.simulate(sl.Model(p=1, k=1, gamma=1, **OTHER_STEP[name]), d=64, alpha=1)
    np.testing.assert_array_equal(sl.rebuild(runs).Q, runs.Q)
