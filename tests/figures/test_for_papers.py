"""What a paper takes from a result: overlays, observables and the citation."""

import io
import re
import zlib
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pytest
import yaml
from fontTools.subset import Options
from fontTools.ttLib import TTFont
from matplotlib.colors import same_color

import sgdlimit as sl
from sgdlimit.figures import drawing
from sgdlimit.figures.charts import Chart, Panel, Series

from helpers import ROOT

MODEL = sl.Model(p=2, k=1, gamma=1)


def test_several_overlays_share_a_legend():
    both, (_, ax) = sl.compare(MODEL, d=100, t=range(3), seeds=4), plt.subplots()
    ax.axhline(0.1, label="floor")
    sl.overlay(both, ax=ax, label=r"run_1, $\gamma$", color=(1, 0, 0))
    sl.overlay(both, ax=ax, label="second")
    sl.overlay(both, ax=ax, label="third")
    handles, labels = ax.get_legend().legend_handles, [x.get_text() for x in ax.get_legend().texts]
    assert labels == ["floor", r"run_1, $\gamma$", "second", "third", "ODE"]
    assert same_color(handles[1].get_color(), "red")
    assert not same_color(handles[2].get_color(), handles[3].get_color())
    with pytest.raises(ValueError, match="color must be"):
        sl.overlay(both, color="reddish")
    plt.close("all")


@pytest.mark.parametrize("name", ["fixed", "random"])
def test_observables_of_runs_and_odes_from_a_named_start_with_a(name):
    start, asked = sl.Start(name, a=[2, -1]), {"cosine": "M[0,0]/sqrt(Q[0,0])", "head": "sum(a)"}
    both = sl.compare(MODEL, start, d=100, t=[0, 1], seeds=3, observables=asked)
    for end in "", "_ode":
        expected = both[f"M{end}"][..., 0, 0] / np.sqrt(both[f"Q{end}"][..., 0, 0])
        np.testing.assert_allclose(both[f"cosine{end}"], expected)
        np.testing.assert_array_equal(both[f"head{end}"], 1)
    longer = sl.simulate(MODEL, start, d=100, t=[0, 1, 2], seeds=3, observables=asked)
    assert sl.extend(both, t=[2]).cosine.equals(longer.cosine)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ("trace(Q)", "must map"),
        ({"risk": "trace(Q)"}, "use the name risk"),
        ({"agrees": "trace(Q)"}, "use the name agrees"),
        ({"x": "Q"}, "one number"),
    ],
)
def test_bad_observables(asked, words):
    with pytest.raises(ValueError, match=words):
        sl.simulate(MODEL, d=10, t=1, observables=asked)


def test_a_pdf_embeds_truetype_fonts_without_their_layout_tables(tmp_path):
    panel = Panel("t", "R", [Series("SGD", [0, 1], [1, 0], "line")])
    defaults = Options().drop_tables
    drawing.save([Chart("risk", "", [panel])], tmp_path)
    streams = re.findall(
        rb"/Length1.*?stream\n(.*?)endstream", (tmp_path / "risk.pdf").read_bytes(), re.S
    )
    (font,) = (TTFont(io.BytesIO(zlib.decompress(stream))) for stream in streams)
    assert "glyf" in font
    assert "GPOS" not in font
    assert Options().drop_tables == defaults


@pytest.mark.parametrize(
    "ends", [(128, 8192), (2048, 131072), (4e4, 3e5), (4e-4, 3e-2), (9e3, 1.1e5)]
)
def test_a_short_logarithmic_axis_has_labels_that_stand_apart(ends):
    figure, ax = plt.subplots(figsize=(3.4, 3), layout="constrained")
    drawing.draw_panel(ax, Panel("d", "R", [Series("SGD", ends, [1, 2], "line")], log="x"))
    figure.draw_without_rendering()
    low, high = ax.get_xlim()
    shown = [label for label in ax.get_xticklabels() if low <= label.get_position()[0] <= high]
    boxes = [label.get_window_extent() for label in shown]
    plt.close(figure)
    assert len(boxes) >= 2
    assert all(right.x0 - left.x1 > boxes[0].height / 2 for left, right in pairwise(boxes))


def test_the_citation_is_of_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text())
    assert (citation["version"], len(citation["authors"])) == (sl.__version__, 1)
