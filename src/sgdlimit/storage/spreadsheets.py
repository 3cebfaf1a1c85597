"""Tables as CSV files, in which text stays text."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path


def _cell(value: object) -> object:
    """A spreadsheet would compute a cell such as -x. In brackets, it means the same and is left."""
    if isinstance(value, str):
        return f"({value})" if value.startswith(tuple("=+-@")) else value
    return None if value != value else value  # NaN is an empty cell.


def write(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    """A row may lack some of the columns."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_cell(row.get(key)) for key in columns] for row in rows)
