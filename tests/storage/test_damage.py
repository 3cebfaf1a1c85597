"""Damage to any file of a store is an error that names it, and never a wrong number."""

import pickle
import shutil

import pytest

import sgdlimit as sl
from sgdlimit.storage import checksums, store

from release.test_release import unpacked

pytestmark = pytest.mark.filterwarnings("ignore:the results in .* are out of date")


@pytest.fixture(params=["released", "with checksums"])
def results(request, tmp_path):
    folder = shutil.copytree(unpacked(tmp_path / "work") / "results", tmp_path / "a/b/results")
    if request.param == "with checksums":
        for root in folder.glob("*/trajectories.zarr"):
            (root / ".snakemake_timestamp").unlink()
            checksums.write(root)
    return folder


def flip(file):
    data = bytearray(file.read_bytes())
    data[-6] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("study", ["rate", "mixed", "wild"])
def test_every_file_is_verified(results, study):
    root = results / study / "trajectories.zarr"
    opened = store.StoredStudy(root)
    opened.files.verify()
    for file in sorted(root.glob("*/**/[!.]*")):
        if file.is_file():
            whole, key = file.read_bytes(), str(file.relative_to(root))
            for damage in flip, lambda x: x.write_bytes(b""), lambda x: x.unlink():
                damage(file)
                with pytest.raises(ValueError, match=f"its file {key}"):
                    opened.files.read(key)
            file.write_bytes(whole)


@pytest.mark.parametrize("array", ["runs/risk", "step"])
@pytest.mark.parametrize("wanted", [{}, {"d": 32}])
def test_a_lost_chunk_or_array_is_named(results, array, wanted):
    (folder,) = results.glob(f"rate/trajectories.zarr/*d32*/{array}")
    for damage in lambda: next(folder.glob("c*")).unlink(), lambda: shutil.rmtree(folder):
        damage()
        with pytest.raises(ValueError, match=f"{array} in .* is damaged.*sgdlimit run"):
            sl.load(results / "rate", **wanted).load()


def test_a_cut_root_or_list_is_named(results):
    root = results / "rate/trajectories.zarr"
    for file in [*root.glob(checksums.NAME), root / "zarr.json"]:
        file.write_bytes(file.read_bytes()[:500])
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            sl.load(root)


def test_a_lazy_study_can_be_pickled_and_saved_again(results, tmp_path):
    study = pickle.loads(pickle.dumps(sl.load(results / "wild")))
    with pytest.warns(UserWarning, match="Consolidated metadata"):
        study.to_zarr(tmp_path / "copy.zarr")
    assert sl.load(tmp_path / "copy.zarr").identical(study)
