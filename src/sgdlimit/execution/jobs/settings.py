"""The job that notes what a study's folder is now asked for. It imports little, to be quick."""

import sys

from sgdlimit.execution.jobs.arguments import Arguments
from sgdlimit.storage import files

REPORT_TITLE = "An sgdlimit report</title>"  # By this a page is known to be ours.
_BODY = "<body>\n"
_NOTICE = (
    '<p id="out-of-date" style="padding: 1rem; background: #ffe9c7"><b>This report is out of '
    "date.</b> The config has changed since it was made. <code>sgdlimit run</code> makes it "
    "again.</p>\n"
)


def settings(arguments: Arguments) -> None:
    """Standard input has two lines: the study's settings, and where its config is."""
    folder = arguments.folder
    study, origin = sys.stdin.readlines()
    file, page = folder / "settings.json", folder.parent / "report.html"
    if page.is_file() and not (file.is_file() and file.read_bytes() == study.encode()):
        text = page.read_text(encoding="utf-8", errors="replace")
        if REPORT_TITLE in text and _NOTICE not in text:
            # Other studies' jobs may be doing the same, so each writes in its own folder.
            marked = folder / ".report.html"
            files.write_text(marked, text.replace(_BODY, _BODY + _NOTICE))
            marked.replace(page)
    files.set_aside_unless_it_holds(file, '"numerics"')
    files.write_text(file, study)
    files.write_text(folder / ".origin.json", origin)
