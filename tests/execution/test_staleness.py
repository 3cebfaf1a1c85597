"""Results are those of the config that claims them, or say that they are not; none is lost."""

import json
import os
import random
import shutil

import pytest

import sgdlimit as sl

from helpers import BIN, assert_same_results, batches, run, snakemake
from release.test_release import unpacked

pytestmark = pytest.mark.slow

TARGET = "results/s/claims.json"


def change(work, **settings):
    config = json.loads((work / "config.yaml").read_text())
    config["studies"]["s"] |= settings
    (work / "config.yaml").write_text(json.dumps(config))


def sgdlimit(work, *arguments, **options):
    return run([BIN / "sgdlimit", *arguments], cwd=work, **options)


def contents(folder):
    files = (x for x in folder.rglob("[!.]*") if x.is_file() and x.name != "settings.json")
    return {x.relative_to(folder): x.read_bytes() for x in files if ".work" not in x.parts}


def failing(work, module, name):
    """An environment in which this function raises, in the workflow's jobs alone."""
    (site := work / "site").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"""
import sys
computes = {{"settings", "integrate", "simulate", "publish"}} & {{*sys.orig_argv}}
if "sgdlimit.execution.jobs" in sys.orig_argv and not computes:
    import {module}
    def fail(*_, **__):
        raise OSError("it broke")
    {module}.{name} = fail
""")
    path = [str(site), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def test_file_times_and_snakemakes_metadata_do_not_decide_what_is_current(finished_copy):
    work, times = finished_copy, random.Random(0)
    for file in work.rglob("*"):
        os.utime(file, (when := 1.7e9 + times.randrange(10**6), when))
    assert "s, already done" in sgdlimit(work, "run", "S").stdout
    assert "Nothing to be done" in snakemake(work, "-n").stdout
    change(work, noise=0.5)
    snakemake(work, "--cores", "1", "--touch", check=False)
    shutil.rmtree(work / ".snakemake")
    for file in work.glob("results/**/*"):  # As from a machine whose clock is ahead.
        os.utime(file, (4e9, 4e9))
    sgdlimit(work, "run", TARGET)
    assert set(sl.summary(sl.load(work / "results/s")).noise.values) == {0.5}
    assert "report is out of date" in (work / "results/report.html").read_text()
    assert "OUT OF DATE" not in sgdlimit(work, "claims").stdout


def test_an_edit_that_is_undone_gives_the_first_results_again(finished_copy, small_run):
    work = finished_copy
    for seeds in 9, 8:
        change(work, seeds=seeds)
        snakemake(work, "--cores", "1", "--rerun-triggers", "mtime", "--", TARGET)
    assert_same_results(work / "results/s", small_run / "results/s")
    assert len(list(work.glob("results/s/.work/*"))) == 1


def test_whatever_shows_an_old_result_says_so(finished_copy):
    work = finished_copy
    change(work, noise=0.5)
    note = "out of date: config.yaml has another noise"
    for step in "edited", "begun":
        if step == "begun":
            sgdlimit(work, "run", "--until", "settings")
        shown = sgdlimit(work.parent, "claims", work / "results").stdout
        assert shown.count("OUT OF DATE") == 5
        assert note in shown
        with pytest.warns(UserWarning, match=note):
            sl.load(work / "results/s")
    (work / "config.yaml").unlink()
    assert "a run that has not finished has another noise" in sgdlimit(work, "claims").stdout


def test_a_failed_job_leaves_the_last_good_results(finished_copy):
    work = finished_copy
    before = contents(work / "results/s")
    change(work, description="New words.", seeds=9)
    done = sgdlimit(work, "run", env=failing(work, "csv", "writer"), check=False)
    assert "aggregate failed: OSError: it broke" in done.stdout
    assert contents(work / "results/s") == before
    broken = failing(work, "matplotlib.figure", "Figure.savefig")
    done = sgdlimit(work, "run", "--keep-incomplete", env=broken, check=False)
    assert "plot failed: OSError: it broke" in done.stdout
    assert contents(work / "results/s/figures") == {
        path.relative_to("figures"): data
        for path, data in before.items()
        if "figures" in path.parts
    }
    sgdlimit(work, "run")
    page = (work / "results/report.html").read_text()
    assert "New words." in page
    assert "out of date" not in page
    assert not list(work.rglob("*.partial"))


def test_damaged_results_are_repaired(finished_copy, small_run):
    work, results = finished_copy, finished_copy / "results"
    cached = batches(work)
    next(results.glob("s/trajectories.zarr/*/runs/risk/c*")).unlink()
    with pytest.raises(ValueError, match=r"runs/risk in .* is damaged"):
        sl.summary(sl.load(results / "s"))
    sgdlimit(work, "run", TARGET)
    assert_same_results(results / "s", small_run / "results/s")
    for name in "s/claims.json", "s/figures/collapse.csv", "report.html":
        (results / name).write_bytes((results / name).read_bytes().replace(b"5", b"6", 1))
    done = sgdlimit(work, "claims", check=False)
    assert done.returncode
    assert "claims.json is damaged" in done.stdout
    assert batches(work) == cached
    shutil.rmtree(work / "cache")
    sgdlimit(work, "run")
    for name in "s/claims.kept-1.json", "s/figures/collapse.kept-1.csv":  # They may be edits.
        (results / name).unlink()
    assert contents(results) == contents(small_run / "results")
    assert not (work / "cache").exists()


def test_a_released_folder_is_out_of_date_until_it_is_run_again(tmp_path):
    work = unpacked(tmp_path)
    assert "OUT OF DATE, was" in sgdlimit(work, "claims").stdout
    sgdlimit(work, "run", "results/rate/claims.json")
    assert "OUT OF DATE" not in sgdlimit(work, "claims").stdout


def test_prune_keeps_a_study_whose_name_another_config_has(finished_copy):
    work = finished_copy
    (work / "config.yaml").rename(work / "mine.yaml")
    (work / "results/s").rename(work / "results/rate")
    cached = batches(work)
    assert "in 0 files" in sgdlimit(work, "prune").stdout
    (work / "other.yaml").write_text("studies: {rate: {kind: rate, noise: 3}}")
    assert "in 0 files" in sgdlimit(work, "prune", "--configfile", "other.yaml").stdout
    assert batches(work) == cached != {}
