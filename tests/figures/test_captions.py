"""Captions and the paragraph of methods say what was drawn and what was run."""

import numpy as np
import pytest

import sgdlimit as sl
from sgdlimit.api.studies import definition_and_results
from sgdlimit.figures import methods
from sgdlimit.figures.charts import Panel, capped_chart

PASSAGE = {"kind": "passage", "p": 1, "k": 1, "below": 0.01, "seeds": 2, "records": 2, "horizon": 1}


def run(**settings):
    return definition_and_results(sl.sweep(**PASSAGE | settings, progress=False))


def test_the_panels_of_a_large_passage_study_show_the_same_families():
    study, results = run(d=[8, 16], gamma=[1 + i / 10 for i in range(20)])
    with np.errstate(invalid="ignore"):  # A run that never crosses takes infinitely many samples.
        (chart,) = study.charts(results)
    cases, families = ([series.label for series in panel.series] for panel in chart.panels)
    assert {label.split(", ", 1)[1] for label in cases} <= set(families)
    assert "γ = 1," in families[0]
    assert "γ = 2.9," in families[-1]
    assert "16 of the 40 curves on the left" in chart.caption
    assert "16 of the 20 curves on the right" in chart.caption


def test_a_caption_counts_the_panels_only_if_some_are_left_out():
    panel = Panel("x", "y", [])
    assert capped_chart("name", "Text.", [panel] * 24).caption == "Text."
    chart = capped_chart("name", "Text.", [panel] * 30)
    assert len(chart.panels) == 24
    assert chart.caption == "Text. 24 of the 30 panels are drawn."


@pytest.mark.parametrize("stop", [True, False])
def test_the_methods_say_whether_runs_stop_at_their_passage(stop):
    _, results = run(d=8, gamma=1, stop=stop)
    assert ("until a first passage" in methods.paragraph(results, has_claims=False)) == stop
