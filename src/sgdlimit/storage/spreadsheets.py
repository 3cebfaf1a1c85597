"""Tables as CSV files, in which text stays text."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def _as_text(cell: object) -> object:
    """A spreadsheet would compute a cell such as -x. In brackets, it means the same and is left."""
    return f"({cell})" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell


def write(table: "pd.DataFrame", path: Path) -> None:
    texts = table.select_dtypes(exclude=["number", "bool"])
    table.assign(**{name: texts[name].map(_as_text) for name in texts}).to_csv(path, index=False)
