"""The manual's samples and the example notebooks run."""

import inspect
import re
import sys

import pytest
import xarray as xr

import sgdlimit as sl
from sgdlimit.config import schema

from helpers import BIN, ROOT, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_configs_load_and_links_lead_somewhere(page, tmp_path):
    for sample in samples(page, "yaml"):
        study = "" if "studies:" in sample else "studies: {s: {kind: rate}}\n"
        (tmp_path / "c.yaml").write_text(study + sample)
        assert schema.load([tmp_path / "c.yaml"]).studies
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link


def test_the_api_reference_has_every_function_with_its_arguments():
    text = (ROOT / "docs/api.md").read_text()
    for name in sl.__all__:
        listed = re.search(rf"`sl\.{name}\((.*?)\)`", text)[1]
        assert re.findall(r"(?:^|, )\**(\w+)", listed) == list(
            inspect.signature(getattr(sl, name)).parameters
        )


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The folder that the README's steps make."""
    folder = tmp_path_factory.mktemp("first")
    run([BIN / "sgdlimit", "init", folder])
    run([BIN / "sgdlimit", "run"], cwd=folder)
    return folder


@pytest.mark.slow
def test_python_samples_and_notebooks_run(first_run, monkeypatch):
    import nbclient
    import nbformat

    monkeypatch.setenv("MPLBACKEND", "agg")
    code = [sample for page in PAGES for sample in samples(page, "python")]
    assert len(code) > 3
    (first_run / "samples.py").write_text("".join(code))
    run([sys.executable, "samples.py"], cwd=first_run)
    monkeypatch.delenv("MPLBACKEND")
    for name in "first_tour", "analyse_a_study", "sweep_in_xarray":
        notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", as_version=4)
        nbclient.execute(notebook, cwd=first_run, timeout=300)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        assert any("image/png" in output.get("data", {}) for output in outputs)
    errors = xr.load_dataset(first_run / "sweep.nc").error
    assert set(errors.dims) == {"d", "gamma", "k", "activation", "seed"}
