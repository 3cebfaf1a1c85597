"""Snakemake's own flags mean what its documentation says."""

import json
import re
import shutil
import tarfile

import pytest

from helpers import BIN, run, snakemake, write_config

pytestmark = pytest.mark.slow

TINY = {"kind": "sweep", "d": 8, "p": 1, "k": 1, "gamma": 1, "seeds": 2, "records": 3}
STUDIES = {"one": TINY, "two": TINY | {"equations": "lines.txt"}}
TABLES = ["aggregate", "publish_tables"]
FIGURES = ["plot", "publish_figures"]
EVERY_RULE = ["settings", "integrate", "simulate", *TABLES, *FIGURES]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = write_config(tmp_path_factory.mktemp("flags"), STUDIES)
    (folder / "lines.txt").write_text("dw = gamma * (y - f) * grad(f, h)")
    snakemake(folder, "--cores", "2")
    return folder


@pytest.fixture
def work(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def jobs(said):
    """Return the rule and the study of each job in Snakemake's output."""
    printed = re.findall(r"(?m)^(?:local)?rule (\w+):\n((?: .*\n)+)", said)
    return sorted(
        (rule, "".join(re.findall(r"wildcards: study=(\w+)", lines)))
        for rule, lines in printed
        if rule != "all"
    )


def jobs_for(rules, names=("one", "two")):
    return sorted([("report", ""), *((rule, name) for rule in rules for name in names)])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", []),
        ("-R report", jobs_for([])),
        ("-R plot", jobs_for(FIGURES)),
        ("-R results/one/figures", jobs_for(FIGURES, ["one"])),
        ("-R aggregate", jobs_for(TABLES + FIGURES)),
        ("-R simulate", jobs_for(EVERY_RULE[1:])),
        ("-F", jobs_for(EVERY_RULE)),
    ],
)
def test_forcing_runs_a_rule_and_those_that_follow_it(flags, expected, finished):
    assert jobs(snakemake(finished, "-n", *flags.split()).stdout) == expected


def test_a_forced_simulation_fills_an_empty_cache_and_forced_tables_need_none(work):
    shutil.rmtree(work / "cache")
    snakemake(work, "-c2", "results/one/cases.csv", "-R", "aggregate")
    assert not (work / "cache").exists()
    said = snakemake(work, "-c2", "results/one/cases.csv", "-R", "simulate").stdout
    assert "2 of 2 runs are new" in said


def test_the_graph_the_summary_and_the_archive_after_a_run(work):
    graph = snakemake(work, "--rulegraph").stdout
    assert set(re.findall(r'label = "(\w+)"', graph)) == {"all", "report", *EVERY_RULE}
    summary = snakemake(work, "--summary").stdout
    assert re.search(r"results/one/claims.json\t.*\tpublish_tables\t.*\tok\tno update", summary)
    assert "update pending" not in summary
    snakemake(work, "--archive", "all.tar")
    with tarfile.open(work / "all.tar") as archive:
        assert {"config.yaml", "lines.txt"} <= set(archive.getnames())


def test_an_edit_concerns_only_its_own_study(work):
    write_config(work, STUDIES | {"one": TINY | {"seeds": 3}})
    changed = snakemake(work, "--list-changes", "input").stdout
    assert "results/one/" in changed
    assert "results/two/" not in changed
    assert jobs(snakemake(work, "-n").stdout) == jobs_for(EVERY_RULE, ["one"])


def test_an_edited_description_costs_only_the_report(work):
    write_config(work, STUDIES | {"one": TINY | {"description": "New words."}})
    assert "out of date" not in run([BIN / "sgdlimit", "claims"], cwd=work).stdout
    assert jobs(snakemake(work, "-c2").stdout) == jobs_for(["settings"], ["one"])
    assert "New words." in (work / "results/report.html").read_text()
    settings = json.loads((work / "results/one/settings.json").read_text())
    assert settings["study"]["description"] == "New words."
    assert jobs(snakemake(work, "-n").stdout) == []


def test_a_profile_need_not_set_the_cores(work):
    (work / "profile").mkdir()
    (work / "profile/config.yaml").write_text("forcerun: [report]")
    said = run([BIN / "sgdlimit", "run", "--profile", "profile", "--show-log"], cwd=work).stdout
    assert jobs(said) == jobs_for([])


def test_studies_ask_for_the_cores_that_they_can_use(tmp_path):
    long = TINY | {"d": 10**8, "seeds": 80}
    write_config(tmp_path, {"tiny": TINY, "long": long, "huge": long | {"seeds": 8000}})
    said = snakemake(tmp_path, "-n", "--cores", "64").stdout
    threads = {}
    for job in re.findall(r"(?m)^rule simulate:\n((?: .*\n)+)", said):
        threads[re.search(r"study=(\w+)", job)[1]] = re.findall(r"threads: (\d+)", job)
    assert threads == {"tiny": [], "long": ["10"], "huge": ["64"]}  # Eight seeds run together.
