"""The jobs `settings` and `publish`, which write the files that users open in `results/<study>/`.

The folder's *manifest* is a hidden list of what sgdlimit wrote there. A study's *version* is a hash
of its settings. These jobs import little, so that they are over in an instant.
"""

import json
import shutil
import sys
from pathlib import Path

from sgdlimit.execution.jobs import Job
from sgdlimit.storage import files, publishing
from sgdlimit.storage.manifest import Manifest

REPORT_TITLE = "An sgdlimit report</title>"  # A page that holds this text is known to be ours.
_BODY = "<body>\n"
_NOTICE = (
    '<p id="out-of-date" style="padding: 1rem; background: #ffe9c7"><b>This report is out of '
    "date.</b> The config has changed since it was made. <code>sgdlimit run</code> makes it "
    "again.</p>\n"
)


def settings(job: Job) -> None:
    """Write a study's settings.json, and note in its manifest where its config is.

    Standard input has those two things, as a line of JSON each.
    """
    file = job.output
    folder = file.parent
    settings_line, origin_line = sys.stdin.readlines()
    if not (file.is_file() and file.read_bytes() == settings_line.encode()):
        _mark_report_out_of_date(folder)
    files.set_aside_unless_it_holds(file, '"numerics"')  # A file without that text is the user's.
    files.write_text(file, settings_line)
    manifest = Manifest.read_or_empty(folder)
    manifest.origin = json.loads(origin_line)
    manifest.write()


def _mark_report_out_of_date(study_folder: Path) -> None:
    """Put a notice at the top of the report, if there is one of ours that has none yet."""
    report = study_folder.parent / "report.html"
    page = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    if REPORT_TITLE in page and _NOTICE not in page:
        # Other studies' jobs may be doing the same, so each writes in its own folder.
        marked = files.partial_name(study_folder / report.name)
        marked.write_text(page.replace(_BODY, _BODY + _NOTICE), encoding="utf-8")
        shutil.move(marked, report)  # That folder may be a link to another disk.


def publish(job: Job) -> None:
    """Publish the new results in the job's input, and delete the work on other versions.

    That input is the folder `results/<study>/.work/<version>/tables`, or `figures` beside it.
    """
    (new_results,) = job.inputs
    publishing.publish(new_results, job.output.parent)
    for version in new_results.parents[1].iterdir():
        if version != new_results.parent:
            shutil.rmtree(version, ignore_errors=True)
