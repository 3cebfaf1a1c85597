"""The jobs that turn the cache into results. Each replaces its files only once all are whole."""

import contextlib
import json
from pathlib import Path

import numpy as np

from sgdlimit.analysis import table
from sgdlimit.analysis.result import Result
from sgdlimit.execution import currency
from sgdlimit.execution.jobs import cached
from sgdlimit.execution.jobs.arguments import Arguments
from sgdlimit.execution.jobs.request import Request
from sgdlimit.execution.jobs.settings import REPORT_TITLE
from sgdlimit.storage import files, record, spreadsheets, store


def _write_store(request: Request, path: Path) -> None:
    study, cases, source = request.study, cached.cases(request), cached.source(request)
    if study.layout == "grid":
        store.write_grid(path, study.stored(), study.alignment(cases), source)
    else:
        store.write_groups(path, study.stored(), cases, source)


def _results(request: Request, path: Path) -> list[Result]:
    study, opened, results = request.study, store.Opened(path), []
    for case in study.cases:
        arrays = opened.arrays(case.identity.name)
        seeds = arrays["runs/risk"].shape[0] if study.analyses > 1 else case.seeds
        results.append(Result(study.with_seeds(case, seeds), arrays))
    return results


def aggregate(arguments: Arguments) -> None:
    import pandas as pd

    request = Request(arguments)
    study, folder = request.study, request.folder
    with contextlib.ExitStack() as staged:
        tables = staged.enter_context(record.publishing(folder, currency.settings_of(study)))
        zarr = folder / store.NAME
        if is_new := not currency.store_is_current(folder, study):
            zarr = staged.enter_context(files.replacing(zarr))
            _write_store(request, zarr)
        results = _results(request, zarr)
        with np.errstate(all="ignore"):  # Diverged runs are infinite.
            spreadsheets.write(pd.DataFrame(table.rows(results)), tables / "cases.csv")
            records = [claim.record() for claim in study.judged(results)]
        (tables / "claims.json").write_text(json.dumps(records, indent=1, allow_nan=False) + "\n")
        diverged = sum(result.diverged for result in results)
        if is_new:
            store.set_aside_foreign(folder / store.NAME)
    if diverged:
        print(f"{request.name}: {diverged:,} runs diverged; cases.csv counts them")


def plot(arguments: Arguments) -> None:
    from sgdlimit.figures import drawing, methods, models

    request = Request(arguments)
    settings = currency.settings_of(request.study)
    with (
        record.publishing(request.folder / "figures", settings) as folder,
        np.errstate(all="ignore"),
    ):
        results = _results(request, request.folder)
        charts = list(request.study.charts(results))
        described = models.described(result.case.model for result in results)
        (folder / ".models.json").write_text(json.dumps(described) + "\n")
        paragraph = methods.paragraph(results, has_claims=request.study.least_seeds > 1)
        (folder / "methods.txt").write_text(paragraph + "\n", "utf-8")
        (folder / ".panels.json").write_text(json.dumps(drawing.save(charts, folder)) + "\n")
        captions = {chart.name: chart.caption for chart in charts}
        (folder / "captions.json").write_text(json.dumps(captions, indent=1) + "\n")


def report(arguments: Arguments) -> None:
    from sgdlimit.figures.report import render

    folders = list(dict.fromkeys(file.parent for file in arguments.paths))
    settings = {folder.name: currency.settings_of(currency.asked(folder)) for folder in folders}
    page, file = render(folders, settings), folders[0].parent / "report.html"
    files.set_aside_unless_it_holds(file, REPORT_TITLE)
    files.write_text(file, page)
