"""The jobs `aggregate`, `plot` and `report`, which turn a study's cached runs into results.

The first two write into a new folder under `results/<study>/.work`, with a *manifest* that lists
their tables or figures. The job `publish` then moves those into place, so a failure here loses no
old results. Their first input is a *request*, the file with the study's settings. The *store* is
the Zarr folder with the arrays of all *cases*, each of which is one model, start and dimension.
"""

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
from sgdlimit.execution.jobs import Job
from sgdlimit.execution.jobs.publish import REPORT_TITLE
from sgdlimit.execution.jobs.request import Request
from sgdlimit.storage import files, provenance, store
from sgdlimit.storage.manifest import Manifest, Part
from sgdlimit.studies import Study

_log = logging.getLogger(__name__)


def _write_store(request: Request, seeds: Mapping[str, int], path: Path) -> None:
    """Write the study's store from the cache. `seeds` counts each case's runs, by its name."""
    study = request.study
    source = request.cached_results()
    cases = [study.with_seeds(case, seeds[case.identity.name]) for case in study.cases]
    if study.layout == "grid":
        store.write_grid(path, study.stored_settings(), study.alignment(cases), source)
    else:
        store.write_groups(path, study.stored_settings(), cases, source)


def _read_results(study: Study, store_path: Path) -> list[Result]:
    """Return each case's result. With `seeds: auto`, the store says how many seeds it came to."""
    stored = store.StoredStudy(store_path)
    has_auto_seeds = study.analyses > 1  # Claims are then judged several times, as seeds are added.
    results = []
    for case in study.cases:
        arrays = stored.arrays(case.identity.name)
        seeds = arrays["runs/risk"].shape[0] if has_auto_seeds else case.seeds
        results.append(Result(study.with_seeds(case, seeds), arrays))
    return results


def _write_manifest(study: Study, folder: Path, part_name: str, paths: Iterable[Path]) -> None:
    """Give a folder of new results a manifest, in which these files are the named part."""
    checksums = {
        path.relative_to(folder).as_posix(): files.checksum(path.read_bytes()) for path in paths
    }
    part = Part(canonical.settings(study), provenance.SOURCE_HASH, checksums)
    Manifest(folder, {part_name: part}).write()


def aggregate(job: Job) -> None:
    """Write the store, cases.csv and claims.json.

    The inputs are a request and the outputs of `simulate`. If the published store is current, only
    the tables are made, and the cache is not needed.
    """
    request = Request(job)
    folder = job.output
    study = request.study
    store_path = request.folder / store.NAME
    folder.mkdir()
    if not staleness.store_is_current(request.folder, study):
        seeds: Counter[str] = Counter()
        for counts_file in job.inputs[1:]:
            seeds.update(json.loads(counts_file.read_bytes()))
        store_path = folder / store.NAME
        _write_store(request, seeds, store_path)
    results = _read_results(study, store_path)
    with np.errstate(all="ignore"):  # Diverged runs are infinite.
        files.write_csv(table.rows(results), folder / "cases.csv")
        records = [claim.record() for claim in study.reported_claims(results)]
    (folder / "claims.json").write_text(json.dumps(records, indent=1, allow_nan=False) + "\n")
    _write_manifest(study, folder, "tables", [folder / "cases.csv", folder / "claims.json"])
    if diverged := sum(result.diverged for result in results):
        _log.warning(f"{diverged:,} runs diverged; cases.csv counts them")


def plot(job: Job) -> None:
    """Draw a study's figures, and write their captions and its paragraph of methods.

    The inputs are a request and the published store.
    """
    from sgdlimit.figures import drawing, methods

    request = Request(job)
    folder = job.output / "figures"
    study = request.study
    store_path = job.inputs[1]
    stored = store.StoredStudy(request.folder)
    if not staleness.is_store_of(stored, study):
        raise ValueError(f"{store_path} is out of date, and its own rules must run first")
    folder.mkdir(parents=True)
    with np.errstate(all="ignore"):
        results = _read_results(study, store_path)
        charts = list(study.charts(results))
        has_claims = study.min_seeds > 1  # Only a claim's interval needs two seeds.
        paragraph = methods.paragraph(results, has_claims, json.loads(stored.attrs["provenance"]))
        (folder / "methods.txt").write_text(paragraph + "\n", "utf-8")
        (folder / ".panels.json").write_text(json.dumps(drawing.save(charts, folder)) + "\n")
        captions = {chart.name: chart.caption for chart in charts}
        (folder / "captions.json").write_text(json.dumps(captions, indent=1) + "\n")
    _write_manifest(study, job.output, "figures", sorted(folder.iterdir()))


def report(job: Job) -> None:
    """Write the page that shows all studies. The inputs are their files settings.json."""
    from sgdlimit.figures.report import render

    by_folder = {file.parent: canonical.read(file) for file in job.inputs}
    page = render(by_folder)
    by_name = {folder.name: study for folder, study in by_folder.items()}
    files.set_aside_unless_it_holds(job.output, REPORT_TITLE)
    with files.replacing(job.output) as partial:
        partial.write_bytes(staleness.with_report_checksum(page.encode(), by_name))
