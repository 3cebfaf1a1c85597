"""Results stay current when only the comments, spacing or order of their equations change."""

from sgdlimit import studies
from sgdlimit.config import canonical
from sgdlimit.execution import staleness

from helpers import in_this_process, write_config

STUDY = {"kind": "sweep", "d": 8, "p": 1, "k": 1, "gamma": 1, "seeds": 2, "records": 3}


def test_only_a_change_of_meaning_puts_results_out_of_date(tmp_path, monkeypatch):
    file = tmp_path / "lines.txt"
    file.write_text("rate = 0.5\ndecay = 2*rate\n")
    settings = STUDY | {"equations": str(file)}
    write_config(tmp_path, {"s": settings})
    first = studies.parse(settings)
    folder, _ = in_this_process(tmp_path, "s", settings, monkeypatch)
    for text, is_current in [
        ("# Weight decay.\ndecay=2 * rate  # Twice.\n\nrate = 0.5", True),
        ("rate = 0.6\ndecay = 2*rate\n", False),
    ]:
        file.write_text(text)
        study = studies.parse(settings)
        assert (canonical.version(study) == canonical.version(first)) == is_current
        assert staleness.store_is_current(folder, study) == is_current
        assert staleness.part_is_current(folder, "tables", study) == is_current
        assert ("out of date" not in staleness.verdict_table([folder])[0]) == is_current
