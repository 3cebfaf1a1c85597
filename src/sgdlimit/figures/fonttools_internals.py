"""The one private setting of fontTools that we change. Matplotlib embeds fonts with fontTools."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def without_layout_tables() -> Iterator[None]:
    """Keep the tables of ligatures and spacing out of the fonts that a PDF embeds.

    A PDF places each glyph itself, and cutting those tables down to its glyphs takes longer than
    drawing it. Matplotlib has no setting for this, so the default of fontTools is changed.
    """
    from fontTools.subset import Options

    dropped = Options().drop_tables
    Options._drop_tables_default = [*dropped, "GDEF", "GPOS", "GSUB", "MATH", "kern"]
    try:
        yield
    finally:
        Options._drop_tables_default = dropped
