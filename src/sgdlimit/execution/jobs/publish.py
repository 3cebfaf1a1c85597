"""The jobs that put files under the names that users open. They import little, to be quick."""

import json
import shutil
import sys

from sgdlimit.execution.jobs.job import Job
from sgdlimit.storage import files, publishing
from sgdlimit.storage.manifest import Manifest

REPORT_TITLE = "An sgdlimit report</title>"  # By this a page is known to be ours.
_BODY = "<body>\n"
_NOTICE = (
    '<p id="out-of-date" style="padding: 1rem; background: #ffe9c7"><b>This report is out of '
    "date.</b> The config has changed since it was made. <code>sgdlimit run</code> makes it "
    "again.</p>\n"
)


def settings(job: Job) -> None:
    """Standard input has two lines: the study's settings, and where its config is."""
    file, folder = job.output, job.output.parent
    study, origin = sys.stdin.readlines()
    page = folder.parent / "report.html"
    if page.is_file() and not (file.is_file() and file.read_bytes() == study.encode()):
        text = page.read_text(encoding="utf-8", errors="replace")
        if REPORT_TITLE in text and _NOTICE not in text:
            # Other studies' jobs may be doing the same, so each writes in its own folder.
            marked = files.partial_name(folder / page.name)
            marked.write_text(text.replace(_BODY, _BODY + _NOTICE), encoding="utf-8")
            marked.replace(page)
    files.set_aside_unless_it_holds(file, '"numerics"')
    files.write_text(file, study)
    manifest = Manifest.read_to_replace(folder)
    manifest.origin = json.loads(origin)
    manifest.write()


def publish(job: Job) -> None:
    """Publish a job's new results, and delete the work on the study's other versions."""
    (new,) = job.inputs
    publishing.publish(new, job.output.parent)
    for version in new.parents[1].iterdir():
        if version != new.parent:
            shutil.rmtree(version, ignore_errors=True)
