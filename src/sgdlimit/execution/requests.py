"""The files in which a run asks its jobs for each study, and which make Snakemake see stale
results.

Snakemake does not run a job again only because its inputs are missing, as they are after an edit.
Without its own notes, it goes by file times alone. So each run writes its requests anew, which
makes them newer than all results, and a rule whose results are current takes its request as
`ancient`.
"""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path

from sgdlimit.config import canonical
from sgdlimit.storage import files
from sgdlimit.studies import Study

# One output of each rule that publishes. Snakemake dates a folder by a file that it puts there.
_DATED_RESULTS = (
    "settings.json",
    "claims.json",
    "figures",
    "figures/.snakemake_timestamp",
    "../report.html",
)


def path(name: str, version: str) -> str:
    return f".snakemake/sgdlimit-requests/{name}/{version}.json"


def tidy(top: Path) -> None:
    """Remove the requests that a killed run had only half written."""
    for file in top.glob(path("*", "*") + ".*"):
        file.unlink(missing_ok=True)


def write(top: Path, studies: Mapping[str, Study]) -> None:
    """`top` is the folder that holds `results`."""
    for name, study in studies.items():
        # Snakemake would pass over a newer input whose content is the same.
        request = canonical.settings(study) | {"time": time.time()}
        with files.shared(file := top / path(name, canonical.version(study))) as stream:
            stream.write(json.dumps(request).encode())
        for result in _DATED_RESULTS:
            _date_before(top / "results" / name / result, file)


def _date_before(result: Path, request: Path) -> None:
    """A result may have come from a machine whose clock is ahead."""
    if result.exists() and result.stat().st_mtime > (now := request.stat().st_mtime):
        os.utime(result, (now - 1, now - 1))
