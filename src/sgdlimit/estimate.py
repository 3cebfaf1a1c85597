"""The table of `sgdlimit plan`: the cost model, scaled to this machine's speed."""

import time
from pathlib import Path

from sgdlimit import cost, planning, runs
from sgdlimit.case import Case
from sgdlimit.config.schema import Config
from sgdlimit.data.cache import Shelf, Span, stretches
from sgdlimit.model import Model
from sgdlimit.starts import Start
from sgdlimit.text import columns

_STUDY_SECONDS = 12  # Starting a study's jobs, and drawing its figures.


def _slowness() -> float:
    """This machine's time for a step over the reference machine's."""
    model = Model(p=8, k=4, gamma=8, noise=0.01)
    case = Case(model=model, start=Start("fixed"), d=10**4, steps=(0, 10**5), odes=())
    timings = []
    for _ in range(3):  # The first may compile.
        began = time.process_time()
        runs.run(case, range(8), False, {})
        timings.append(time.process_time() - began)
    return min(timings) / cost.seconds(case, 8)


def _duration(seconds: float) -> str:
    unit, size = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{seconds / size:,.{int(size > 1)}f} {unit}"


def table(config: Config) -> str:
    slowness, cache = _slowness(), Path(config.cache).expanduser()
    rows = [
        [
            "study",
            "cases",
            "runs",
            "steps",
            "CPU time",
            "cached",
            "CPU left",
            "longest batch",
            "memory",
            "disk",
        ]
    ]
    for name, study in config.studies.items():
        cases, computing, missing, longest = study.cases, 0.0, 0.0, 0.0
        for case in cases:
            shelf, odes = Shelf(cache, case), planning.shared_ode_seconds(case)
            computing += odes + cost.seconds(case, case.seeds)
            longest = max(longest, odes, planning.longest_batch_seconds(case))
            missing += 0 if shelf.odes.exists() else odes
            for stretch in stretches(case):
                gaps = shelf.missing(Span(stretch.first, stretch.stop, stretch.kept))
                missing += sum(planning.span_seconds(case, gap) for gap in gaps)
        rest = sum(map(planning.storing_seconds, cases)) + _STUDY_SECONDS
        rows.append(
            [
                name,
                f"{len(cases):,}",
                f"{sum(case.seeds for case in cases):,}",
                f"{sum(case.seeds * case.steps[-1] for case in cases):.3g}",
                _duration(slowness * (computing + rest)),
                f"{max(0, 1 - missing / computing):.0%}",
                _duration(slowness * (missing + rest)),
                _duration(slowness * longest),
                f"{(cost.PROCESS_BYTES + max(map(cost.batch_bytes, cases))) / 1e9:.2g} GB a core",
                f"{sum(map(planning.disk_bytes, cases)) / 1e6:,.0f} MB",
            ]
        )
    return columns(rows)
