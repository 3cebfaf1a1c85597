"""Requests: the files that tell a run's jobs what each study is, and make stale results look old.

A request holds a study's settings, and is an input of the study's rules. `staleness` decides from
their content whether results are current, but Snakemake must be brought to agree. Jobs write in a
folder named by the study's *version*, a hash of its settings, so after an edit their files are
missing. Snakemake would not make those while the old results exist and no input is newer. So each
run writes its requests anew, which makes them newer than all results. A rule whose results are
current marks its request as `ancient`, so that Snakemake ignores its time.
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
    """Return the place, in the working folder, of the request for this version of a study."""
    return f".snakemake/sgdlimit-requests/{name}/{version}.json"


def tidy(working_folder: Path) -> None:
    """Remove the requests that a killed run had only half written."""
    for file in working_folder.glob(path("*", "*") + ".*"):
        file.unlink(missing_ok=True)


def write(working_folder: Path, studies: Mapping[str, Study]) -> None:
    """Write the request of each of the named studies, and see that none of its results is newer."""
    for name, study in studies.items():
        # The time is added since Snakemake passes over a newer input whose content is the same.
        request = canonical.settings(study) | {"time": time.time()}
        file = working_folder / path(name, canonical.version(study))
        with files.open_shared(file) as stream:
            stream.write(json.dumps(request).encode())
        for dated in _DATED_RESULTS:  # They may have come from a machine whose clock is ahead.
            result = working_folder / "results" / name / dated
            if result.exists() and result.stat().st_mtime > (now := file.stat().st_mtime):
                os.utime(result, (now - 1, now - 1))
