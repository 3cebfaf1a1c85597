"""The jobs that turn the cache into results."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sgdlimit.analysis.result import Result
from sgdlimit.case import Case
from sgdlimit.cluster import tasks
from sgdlimit.data import cache, store
from sgdlimit.jobs.compute import Request
from sgdlimit.model import Arrays


def _parts(request: Request, case: Case) -> Iterator[Arrays]:
    """The case's results in the order of their seeds. What has gone missing is computed here."""
    shelf = cache.Shelf(request.cache, case)
    for batch in cache.batches(case):
        for part, held in shelf.cover(batch):
            if held is None or (arrays := cache.read(shelf.folder / held.file)) is None:
                held, every = part, request.cluster.checkpoint_seconds
                tasks.simulate(tasks.silent, case, shelf.folder, part, every)
                if (arrays := cache.read(shelf.folder / part.file)) is None:
                    raise OSError(f"{shelf.folder / part.file} was written but cannot be read")
            rows = slice(part.first - held.first, part.stop - held.first)
            yield {path: values[rows] for path, values in arrays.items()}


def _results(request: Request, path: Path) -> list[Result]:
    root = store.open_root(path)
    return [Result(case, root[case.name]) for case in request.study.cases]


def aggregate(arguments: Namespace) -> None:
    import pandas as pd

    request, (_, zarr, table, claims) = Request(arguments), arguments.paths
    study = request.study

    def source(case: Case) -> tuple[Arrays, Iterator[Arrays]]:
        return tasks.solutions(case, request.cache / case.key), _parts(request, case)

    store.write(zarr, study.stored(), study.cases, source)
    results = _results(request, zarr)
    with np.errstate(all="ignore"):  # Diverged runs are NaN and infinite.
        pd.DataFrame([result.row() for result in results]).to_csv(table, index=False, na_rep="")
        records = [claim.record() for claim in study.claims(results)]
    claims.write_text(json.dumps(records, indent=1, allow_nan=False) + "\n")
    if diverged := sum(result.diverged for result in results):
        print(f"{request.name}: {diverged:,} runs diverged; cases.csv counts them")


def plot(arguments: Namespace) -> None:
    from sgdlimit.analysis import drawing

    request, (_, zarr, folder) = Request(arguments), arguments.paths
    folder.mkdir(exist_ok=True)
    with np.errstate(all="ignore"):
        charts = list(request.study.charts(_results(request, zarr)))
        drawing.save(charts, folder)
    captions = {chart.name: chart.caption for chart in charts}
    (folder / "captions.json").write_text(json.dumps(captions, indent=1) + "\n")


def report(arguments: Namespace) -> None:
    from sgdlimit.report import render

    *files, page = arguments.paths
    text = render(list(dict.fromkeys(file.parent for file in files)))
    partial = page.with_name(f".{page.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(page)
