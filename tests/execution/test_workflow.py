"""The real workflow, on a real Dask cluster."""

import json
import os
import re
import urllib.parse

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import yaml

import sgdlimit as sl

from helpers import BIN, ROOT, assert_same_results, run, snakemake, write_config

PHONE = 360
MARKUP = "<img src=x onerror='document.title=1'> & {{ 7 * 7 }} $(touch gotcha) \"γ\""
SWEEP = {"kind": "sweep", "d": [32, 64], "p": 2, "gamma": 1, "noise": 0.01, "seeds": 5}
STUDIES = {
    "mine": SWEEP | {"description": MARKUP},
    "rate-é": {"kind": "rate", "gamma_eff": 1, "d": [64, 256], "seeds": 16, "start": "random"},
    "wild": {
        "kind": "sweep",
        "d": 2,
        "p": 1,
        "k": 1,
        "gamma": [3e4, 3e4 + 1],
        "noise": 1,
        "seeds": 40,
    },
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flow") / "Zoë's runs"
    (write_config(folder, STUDIES) / "config.yaml").rename(folder / "mine.yaml")
    return folder, snakemake(folder, "--cores", "64", "--configfile", folder / "mine.yaml").stdout


def test_a_whole_run(finished, require, tmp_path):
    folder, output = finished
    results = folder / "results"
    assert {path.name for path in results.iterdir()} == {*STUDIES, "report.html"}
    assert re.search(r"rate-é +exponent_d +-0.5 ± 0.02 +-0\.\d+ \[", output)
    assert re.search(r"simulate mine: +100% .* left", output)
    assert "Warning" not in output
    assert (
        "Nothing to be done"
        in snakemake(
            folder, "-n", "--config", "cluster={workers: 9}", "--configfile", folder / "mine.yaml"
        ).stdout
    )

    table = pd.read_csv(results / "mine/cases.csv")
    both = sl.compare(
        sl.Model(p=2, k=2, gamma=1, noise=0.01), d=64, t=np.linspace(0, 2, 65), seeds=5
    )
    assert table.loc[1, ["d", "p", "k", "gamma", "gamma_eff", "dt", "seeds"]].tolist() == [
        64,
        2,
        2,
        1,
        0.5,
        1 / 128,
        5,
    ]
    assert table.error_mean[1] == both.error.mean()
    stored = xr.open_datatree(results / "mine/trajectories.zarr")[table.case[1]]
    np.testing.assert_array_equal(stored["sgd"].Q, both.Q)
    plotted = pd.read_csv(results / "mine/figures/risk.csv").query("series == 'd = 64'")
    np.testing.assert_allclose(plotted.y, both.risk.mean("seed"))
    assert (results / "mine/figures/risk.pdf").read_bytes().startswith(b"%PDF")

    claims = json.loads((results / "rate-é/claims.json").read_text())
    assert set(claims[0]) >= {"name", "estimate", "low", "high", "expected", "tolerance", "verdict"}
    assert [claim["control"] for claim in claims] == [False] * 3 + [True] * 2

    wild = pd.read_csv(results / "wild/cases.csv")
    assert wild.diverged.between(1, 39).all()
    assert np.isinf(wild[["error_mean", "error_max_of_mean"]]).all(axis=None)
    assert f"\n{wild.diverged.sum()} runs diverged" in output

    require("chromium")
    page = browse(results / "report.html", tmp_path)
    assert page["verdicts"] == [claim["verdict"] for claim in claims]
    assert page["gauges"] == len(claims)
    assert page["figures"] == 1 + len(list(results.glob("*/figures/*.png")))
    assert all(page["drawn"])
    assert page["width"] <= PHONE
    assert page["text"].index("The theorem") < page["text"].index("measured")
    assert "d<sup>−1/2</sup>" in (results / "report.html").read_text()
    assert "Its ODE" in page["text"]
    assert "^(" not in page["text"]
    assert "every default" in page["text"]
    assert "gamma_second" not in page["text"]
    assert not page["addresses"]
    assert MARKUP in page["text"]
    assert not list(folder.rglob("gotcha"))
    assert yaml.safe_load(page["config"])["studies"]["mine"]["d"] == [32, 64]


def browse(report, scratch):
    """What headless Chromium makes of the page, alone in a folder and on a phone."""
    (scratch / "report.html").write_bytes(report.read_bytes())
    (scratch / "probe.html").write_text("""<iframe src="report.html" width="360" onload="
        const page = this.contentDocument, all = s => [...page.querySelectorAll(s)];
        document.body.textContent = 'FOUND' + encodeURIComponent(JSON.stringify({
            width: page.documentElement.scrollWidth,
            verdicts: all('.verdict b').map(b => b.innerText),
            gauges: all('.gauge').length,
            figures: all('figure').length,
            drawn: all('img').map(image => image.naturalWidth > 0),
            addresses: all('[src], [href]')
                .map(e => e.getAttribute('src') || e.getAttribute('href'))
                .filter(address => !/^(data:|#)/.test(address)),
            text: page.body.innerText,
            config: page.querySelector('#config').textContent}))"></iframe>""")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={scratch / 'profile'}",
    ]
    shown = run([*command, (scratch / "probe.html").as_uri()]).stdout
    return json.loads(urllib.parse.unquote(re.search(r"FOUND([^<]*)", shown)[1]))


@pytest.mark.slow
def test_only_new_work_is_done_and_the_rest_can_be_pruned(tmp_path):
    target, grown = "results/s/claims.json", SWEEP | {"d": [32, 64, 128], "seeds": 12}
    folder = write_config(tmp_path / "grown", {"s": SWEEP})
    snakemake(folder, "--cores", "1", target)
    old = {file: file.stat().st_mtime_ns for file in folder.glob("cache/*/*")}
    write_config(folder, {"s": grown})
    assert re.search(
        r"\ns +3 +36 .* [1-9]\d?% ", run([BIN / "sgdlimit", "plan"], cwd=folder).stdout
    )
    assert "26 of 36 runs are new" in snakemake(folder, "--cores", "1", target).stdout
    assert old == {file: file.stat().st_mtime_ns for file in old}
    assert sl.load(folder / "results/s").equals(sl.sweep(**grown))

    write_config(folder, {"another": SWEEP | {"d": 9}})
    assert "in 0 files" in run([BIN / "sgdlimit", "prune"], cwd=folder).stdout
    write_config(folder, {"s": grown | {"d": 64}})
    (notes := next(iter(old)).with_name("notes.txt")).write_text("mine")
    results = sorted(folder.glob("results/**/*"))
    assert "in 7 files" in run([BIN / "sgdlimit", "prune"], cwd=folder).stdout
    assert notes.exists()
    assert sorted(folder.glob("results/**/*")) == results
    assert "0 of 12 runs are new" in snakemake(folder, "--cores", "1", target).stdout


@pytest.mark.slow
def test_a_study_split_into_jobs_gives_the_same_numbers(folder, undisturbed):
    work = folder(cluster={"job_cpu_hours": 0.001})
    snakemake(work, "--cores", "2", "results/s/claims.json")
    assert len(list(work.glob("logs/s/*/simulate-*.log"))) > 1
    assert_same_results(work / "results/s", undisturbed / "results/s")


@pytest.mark.slow
def test_a_dry_run_of_one_shipped_study_writes_no_result(tmp_path):
    output = snakemake(tmp_path, "-n", "rate").stdout
    assert "results/rate/claims.json" in output
    assert "results/width" not in output
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_only_the_runs_of_a_study_on_gpus_ask_for_one(tmp_path):
    write_config(tmp_path, {"s": SWEEP | {"device": "cuda"}, "other": SWEEP})
    flags = "--profile=slurm-gpu", "--set-resources", "simulate:slurm_partition=fast"
    jobs = run([BIN / "sgdlimit", "run", "-n", *flags], cwd=tmp_path).stdout.split("\nrule ")
    (job,) = (job for job in jobs if re.search(r"\bgpu=", job))
    assert job.startswith("simulate:")
    assert all(x in job for x in ("study=s,", "gpu=1", "slurm_partition=fast"))


@pytest.mark.slow
def test_a_bad_config_stops_everything_with_one_message(tmp_path):
    write_config(tmp_path, {"good": SWEEP, "bad": SWEEP | {"nosie": 1}})
    done = snakemake(tmp_path, "--cores", "2", check=False)
    assert done.returncode
    assert done.stdout.count("studies.bad.nosie: unknown key; did you mean 'noise'?") == 1
    assert "Traceback" not in done.stdout
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_another_snakefile_can_use_ours_as_a_module(tmp_path):
    (tmp_path / "Snakefile").write_text(f"""
module sgd:
    snakefile: {str(ROOT / "Snakefile")!r}
    config: {{"studies": {{"s": {SWEEP!r}}}}}
    prefix: "inner"

use rule * from sgd as sgd_*
""")
    run([BIN / "snakemake", "--cores", "2", "inner/results/s/cases.csv"], cwd=tmp_path)
    assert sl.load(tmp_path / "inner/results/s").equals(sl.sweep(**SWEEP))
