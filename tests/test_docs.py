"""The manual's samples, the docstrings' examples and the notebooks run."""

import doctest
import inspect
import re
import runpy
import sys
from collections import Counter

import matplotlib.pyplot as plt
import pytest
import xarray as xr

import sgdlimit as sl
from sgdlimit.config import examples, schema

from helpers import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
GALLERY = ROOT / "docs/gallery.md"
NUMBER = r"-?\d[\d,.:]*(e[-+]\d+)?"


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


def test_the_results_and_the_gallery_name_every_example_and_every_figure_is_shown():
    results = (ROOT / "docs/results.md").read_text() + GALLERY.read_text()
    assert [name for name in examples.by_name() if f"`{name}`" not in results] == []
    shown = set(re.findall(r"figures/([\w-]+)\.png", "".join(x.read_text() for x in PAGES)))
    assert shown == {file.stem for file in ROOT.glob("docs/figures/*")}
    copied = runpy.run_path(ROOT / "tools/figures.py")["FIGURES"]
    assert {name for name in shown if not name.startswith("tutorial-")} == set(copied)


def test_the_gallery_has_the_lines_of_every_example_that_is_written_as_equations():
    page = GALLERY.read_text()
    names = [name for name, file in examples.by_name().items() if "equations:" in file.read_text()]
    for kind in "lines", "ODE":
        assert sorted(re.findall(rf"<!-- {kind} of (\w+) -->", page)) == sorted(names)
    assert runpy.run_path(ROOT / "tools/gallery.py")["with_lines"](page) == page


def symbols_of_each_ode(page):
    """How often each symbol and number occurs. SymPy's order of terms changes only their places,
    the breaks between rows, the brackets, and whether a sum's first term needs its plus."""
    layout = r"\\(cr|quad|left|right|[Bb]igg?[lr]|hspace\{.*?\})|</?(details|summary)>|Show the ODE"
    return {
        name: Counter(re.findall(r"\\?[A-Za-z]+|\d+|-", re.sub(layout, " ", text)))
        for name, text in re.findall(r"<!-- ODE of (\w+) -->(.*?)<!-- end -->", page, re.DOTALL)
    }


@pytest.mark.slow
def test_the_gallery_has_the_odes_that_its_examples_give():
    page = GALLERY.read_text()
    renewed = runpy.run_path(ROOT / "tools/gallery.py")["with_odes"](page)
    assert symbols_of_each_ode(page) == symbols_of_each_ode(renewed), "run tools/gallery.py"


@pytest.mark.parametrize("name", sl.__all__)
def test_a_docstring_has_each_parameter_the_result_and_an_example(name):
    public = getattr(sl, name)
    text = inspect.getdoc(public)
    section = re.search(r"Parameters\n-+\n(.*?)\n\n", text, re.DOTALL)[1]
    listed = re.findall(r"\w+", " ".join(re.findall(r"^\S.*", section, re.MULTILINE)))
    assert sorted(listed) == sorted(inspect.signature(public).parameters)
    assert inspect.isclass(public) or "Returns\n---" in text
    assert f"sl.{name}(" in text.partition("Examples\n---")[2]
    assert f"`sl.{name}`" in (ROOT / "docs/api.md").read_text()


def shape_of(page):
    """Numbers and their alignment differ between machines. Words, and so verdicts, must not."""
    return re.sub(rf"{NUMBER}( s\b| min\b)?", "0", page).split()


def run_notebook(name, folder):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=folder, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
def test_the_tutorial_and_then_every_sample_and_docstring_and_two_notebooks(tmp_path, monkeypatch):
    tutorial = runpy.run_path(ROOT / "tools/tutorial.py")
    assert shape_of(tutorial["follow"](tmp_path)) == shape_of(tutorial["PAGE"].read_text())
    first_run = tmp_path / "mine"

    monkeypatch.chdir(first_run)
    runner = doctest.DocTestRunner()
    for name in sl.__all__:
        (examples_of_one,) = doctest.DocTestFinder(recurse=False).find(getattr(sl, name), globs={})
        runner.run(examples_of_one)
    plt.close("all")
    assert (runner.failures, runner.tries > 2 * len(sl.__all__)) == (0, True)

    monkeypatch.setenv("MPLBACKEND", "agg")
    code = [sample for page in PAGES for sample in samples(page, "python")]
    assert len(code) > 3
    (first_run / "samples.py").write_text("".join(code))
    run([sys.executable, "samples.py"], cwd=first_run)
    monkeypatch.delenv("MPLBACKEND")
    for name in "first_tour", "analyse_a_study":
        run_notebook(name, first_run)


@pytest.mark.exhaustive
def test_the_notebooks_of_a_best_schedule_and_of_a_sweep(tmp_path):
    for name in "best_schedule", "sweep_in_xarray":
        run_notebook(name, tmp_path)
    errors = xr.load_dataset(tmp_path / "sweep.nc").error
    assert set(errors.dims) == {"d", "gamma", "k", "activation", "seed"}
