"""The kind `passage`, which measures the time to learn for any model.

A run's *first passage* is the first step at which a chosen quantity, such as the risk, reaches a
level. The figures show how the samples that this takes are spread over the runs, and how their
median grows with the dimension d. A *case* is one combination of the config's listed values, and a
*family* is the cases that differ only in d. The kind only measures, and tests no prediction.
"""

from collections.abc import Iterator

import numpy as np

from sgdlimit.analysis import bootstrap
from sgdlimit.analysis.result import Result
from sgdlimit.figures.charts import Chart, Panel, Series, crossed_share, estimates, omission_note
from sgdlimit.problem.state import Array
from sgdlimit.runs.case import Case
from sgdlimit.runs.passage import Passage
from sgdlimit.studies.base import Results, group_by
from sgdlimit.studies.general.sweep import Sweep, evenly_chosen
from sgdlimit.studies.own_figure import MAX_CURVES
from sgdlimit.values.types import Flag, RealNumber, Whole


def _median_samples(result: Result) -> Array:
    """Return the bootstrap's resamples of the median number of samples to the first passage."""
    return bootstrap.median(result.case, result.passage_samples())


class FirstPassage(Sweep):
    """Finds the exact step at which each run first reaches a level.

    It also counts the runs that have not reached the level by the horizon. It tests no prediction,
    so it has no claims.
    """

    of: str = "risk"
    """What is watched: a measure such as `risk`, a variable, or an entry such as `M[0,0]`, counted
    from 0. `Q` or `M` alone means the largest absolute value of any entry."""
    above: RealNumber | None = None
    """The level that `of` must rise to. Give this or `below`."""
    below: RealNumber | None = None
    """The level that `of` must fall to."""
    stop: Flag = True
    """Whether a run stops at its first passage. Its later records then repeat that state, and there
    is no ODE."""
    # The seeds whose overlaps Q and M are stored. Passages are found without those, so a few do.
    keep: Whole | None = 8

    def make_cases(self) -> Iterator[Case]:
        passage = Passage(of=self.of, above=self.above, below=self.below, stop=self.stop)
        odes = () if self.stop else ("full",)  # "full" is the true ODE, with all of its terms.
        return (self.case_at(point, passage=passage, odes=odes) for point in self.points())

    def charts(self, results: Results) -> Iterator[Chart]:
        """Yield the figure of the passages, and a sweep's figures if the runs do not stop. Where
        there are too many curves, the left panel's cases are among the right panel's families."""
        families = group_by(results, lambda case: self.label_without(case, "d"))
        drawn_labels = evenly_chosen(list(families), MAX_CURVES)
        medians: list[Series] = []
        for colour, label in enumerate(drawn_labels):
            family = families[label]
            d = [result.case.d for result in family]
            resamples = [_median_samples(result) for result in family]
            medians.append(estimates(label, d, resamples, family, colour, "joined"))
        on_the_right = [
            result for result in results if self.label_without(result.case, "d") in drawn_labels
        ]
        shares = [
            crossed_share(", ".join(self.axis_labels(result.case).values()), result, colour)
            for colour, result in enumerate(evenly_chosen(on_the_right, MAX_CURVES))
        ]
        omissions = omission_note(len(shares), len(results), "curves on the left")
        omissions += omission_note(len(medians), len(families), "curves on the right")
        never_count = sum(int(np.isinf(result.passage_steps()).sum()) for result in results)
        run_count = sum(result.case.seeds for result in results)
        yield Chart(
            "passage",
            f"Left: the share of runs that have reached {results[0].case.passage}. Right: the "
            f"median samples that they take, with {self.confidence} intervals, where over half get "
            f"there. Of all {run_count} runs, {never_count} never do.{omissions}",
            [
                Panel("samples", "share that have crossed", shares, log="x"),
                Panel("dimension d", "samples to the level", medians, log="xy"),
            ],
        )
        if not self.stop:
            yield from super().charts(results)


STUDY = FirstPassage
