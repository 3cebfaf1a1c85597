"""The jobs that turn the cache into results."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from sgdlimit.analysis import table
from sgdlimit.analysis.result import Result
from sgdlimit.config import canonical
from sgdlimit.execution import staleness
from sgdlimit.execution.jobs.job import Job
from sgdlimit.execution.jobs.publish import REPORT_TITLE
from sgdlimit.execution.jobs.request import Request, cached_source
from sgdlimit.storage import files, provenance, store
from sgdlimit.storage.manifest import Manifest, Part

_log = logging.getLogger(__name__)


def _write_store(request: Request, seeds: Mapping[str, int], path: Path) -> None:
    study, source = request.study, cached_source(request.cache)
    cases = [study.with_seeds(case, seeds[case.identity.name]) for case in study.cases]
    if study.layout == "grid":
        store.write_grid(path, study.stored_settings(), study.alignment(cases), source)
    else:
        store.write_groups(path, study.stored_settings(), cases, source)


def _results(request: Request, path: Path) -> list[Result]:
    study, opened, results = request.study, store.StoredStudy(path), []
    for case in study.cases:
        arrays = opened.arrays(case.identity.name)
        seeds = arrays["runs/risk"].shape[0] if study.analyses > 1 else case.seeds
        results.append(Result(study.with_seeds(case, seeds), arrays))
    return results


def _ready_to_publish(request: Request, new: Path, part: str, paths: Iterable[Path]) -> None:
    """Give the folder of `new` results a manifest, in which these files are this part."""
    checksums = {x.relative_to(new).as_posix(): files.checksum(x.read_bytes()) for x in paths}
    made = Part(canonical.settings(request.study), provenance.SOURCE_HASH, checksums)
    Manifest(new, {part: made}).write()


def aggregate(job: Job) -> None:
    """If the published store is current, only the tables are new, and the cache is not needed."""
    request, new = Request(job), job.output
    study, zarr = request.study, request.folder / store.NAME
    new.mkdir()
    if not staleness.store_is_current(request.folder, study):
        seeds: Counter[str] = Counter()
        for runs in job.inputs[1:]:
            seeds.update(json.loads(runs.read_bytes()))
        _write_store(request, seeds, zarr := new / store.NAME)
    results = _results(request, zarr)
    with np.errstate(all="ignore"):  # Diverged runs are infinite.
        files.write_csv(table.rows(results), new / "cases.csv")
        records = [claim.record() for claim in study.reported_claims(results)]
    (new / "claims.json").write_text(json.dumps(records, indent=1, allow_nan=False) + "\n")
    _ready_to_publish(request, new, "tables", [new / "cases.csv", new / "claims.json"])
    if diverged := sum(result.diverged for result in results):
        _log.warning(f"{diverged:,} runs diverged; cases.csv counts them")


def plot(job: Job) -> None:
    from sgdlimit.figures import drawing, methods

    request, folder = Request(job), job.output / "figures"
    if not staleness.is_store_of(store.StoredStudy(request.folder), request.study):
        raise ValueError(f"{job.inputs[1]} is out of date, and its own rules must run first")
    folder.mkdir(parents=True)
    with np.errstate(all="ignore"):
        results = _results(request, job.inputs[1])
        charts = list(request.study.charts(results))
        described = methods.typeset_models(result.case.model for result in results)
        (folder / ".models.json").write_text(json.dumps(described) + "\n")
        paragraph = methods.paragraph(results, has_claims=request.study.min_seeds > 1)
        (folder / "methods.txt").write_text(paragraph + "\n", "utf-8")
        (folder / ".panels.json").write_text(json.dumps(drawing.save(charts, folder)) + "\n")
        captions = {chart.name: chart.caption for chart in charts}
        (folder / "captions.json").write_text(json.dumps(captions, indent=1) + "\n")
    _ready_to_publish(request, job.output, "figures", sorted(folder.iterdir()))


def report(job: Job) -> None:
    """Its inputs are the studies' settings."""
    from sgdlimit.figures.report import render

    studies = {file.parent: canonical.read(file) for file in job.inputs}
    page = render({folder: study.description for folder, study in studies.items()})
    by_name = {folder.name: study for folder, study in studies.items()}
    files.set_aside_unless_it_holds(job.output, REPORT_TITLE)
    with files.replacing(job.output) as partial:
        partial.write_bytes(staleness.sealed(page.encode(), by_name))
