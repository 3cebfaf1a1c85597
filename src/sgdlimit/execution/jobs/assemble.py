"""The jobs that turn the cache into results. Each replaces its files only once all are whole."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sgdlimit.analysis import table
from sgdlimit.analysis.result import Result
from sgdlimit.costs.batches import batches
from sgdlimit.execution import currency
from sgdlimit.execution.jobs.arguments import Arguments
from sgdlimit.execution.jobs.request import Request
from sgdlimit.problem.state import Arrays
from sgdlimit.runs.case import Case
from sgdlimit.storage import files, record, store
from sgdlimit.storage.record import Record
from sgdlimit.storage.shelf import Listing, Shelf


def _lost(case: Case) -> RuntimeError:
    return RuntimeError(f"the cache has lost results of {case}; another run will compute them")


def _found(arrays: Arrays | None, case: Case) -> Arrays:
    if arrays is None:
        raise _lost(case)
    return arrays


def _parts(shelf: Shelf, case: Case) -> Iterator[Arrays]:
    """The case's results in the order of their seeds."""
    for batch in batches(case):
        for part, held in shelf.cover(batch):
            yield _found(held.rows(part) if held else None, case)


def _write_store(request: Request, path: Path) -> None:
    study, listing = request.study, Listing(request.cache)

    def source(case: Case) -> tuple[Arrays, Iterator[Arrays]]:
        shelf = Shelf(listing, case)
        return _found(shelf.odes.read(), case) if case.shares_odes else {}, _parts(shelf, case)

    if study.layout == "grid":
        store.write_grid(path, study.stored(), study.alignment(study.cases), source)
    else:
        store.write_groups(path, study.stored(), study.cases, source)


def _results(request: Request, path: Path) -> list[Result]:
    opened = store.Opened(path)
    return [Result(case, opened.arrays(case.identity.name)) for case in request.study.cases]


def aggregate(arguments: Arguments) -> None:
    import pandas as pd

    request = Request(arguments)
    study, folder = request.study, request.folder
    with contextlib.ExitStack() as staged:
        note = staged.enter_context(files.replacing(folder / record.NAME))
        zarr = folder / store.NAME
        if not currency.store_is_current(folder, study):
            zarr = staged.enter_context(files.replacing(zarr))
            _write_store(request, zarr)
        rows = staged.enter_context(files.replacing(folder / "cases.csv"))
        claims = staged.enter_context(files.replacing(folder / "claims.json"))
        results = _results(request, zarr)
        with np.errstate(all="ignore"):  # Diverged runs are NaN and infinite.
            pd.DataFrame(table.rows(results)).to_csv(rows, index=False, na_rep="")
            records = [claim.record() for claim in study.claims(results)]
        claims.write_text(json.dumps(records, indent=1, allow_nan=False) + "\n")
        diverged = sum(result.diverged for result in results)
        written = [("cases.csv", rows), ("claims.json", claims)]
        Record.of(currency.settings_of(study), written).write(note)
    if diverged:
        print(f"{request.name}: {diverged:,} runs diverged; cases.csv counts them")


def plot(arguments: Arguments) -> None:
    from sgdlimit.figures import drawing

    request = Request(arguments)
    with files.replacing(request.folder / "figures") as folder, np.errstate(all="ignore"):
        folder.mkdir()
        charts = list(request.study.charts(_results(request, request.folder)))
        drawing.save(charts, folder)
        captions = {chart.name: chart.caption for chart in charts}
        (folder / "captions.json").write_text(json.dumps(captions, indent=1) + "\n")
        written = [(file.name, file) for file in sorted(folder.iterdir())]
        Record.of(currency.settings_of(request.study), written).write(folder / record.NAME)


def report(arguments: Arguments) -> None:
    from sgdlimit.figures.report import render

    folders = list(dict.fromkeys(file.parent for file in arguments.paths))
    settings = {folder.name: currency.settings_of(currency.asked(folder)) for folder in folders}
    files.write_text(folders[0].parent / "report.html", render(folders, settings))
