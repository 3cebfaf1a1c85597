"""Reading a list of eigenvalues, such as those of a data set's covariance, for `Spectrum`.

They come from Python, from a .npy file, or from a text file that NumPy, pandas, R or a spreadsheet
may have written. A misread number would change the model in silence. So the text reader skips only
what is surely a title or a comment, and refuses a line that could be read in two ways.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.state import Array

_MAX_EIGENVALUES = 10**6
_MAX_BYTES = 40 * _MAX_EIGENVALUES  # NumPy writes 25 for each, and this leaves room for more.
# How far below 0 single precision can take an eigenvalue, as a share of the largest one.
_NEGATIVE_TOLERANCE = 1e-5
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# What programs write in place of a number that they lack.
_MISSING = re.compile(r"n/?a|nan|inf(inity)?|null|none|missing|#[a-z/0]+[!?]|#n/a|#{3,}", re.I)


def _is_title(line: str) -> bool:
    """Return whether a line is words, with no number in it that could be data."""
    cells = [cell.strip(' "') for cell in re.split(r"[,;\t=:\[(]", line)]
    if any(re.fullmatch(_NUMBER, cell) or _MISSING.fullmatch(cell) for cell in cells):
        return False
    # Two numbers in a row, a decimal, a number after = or [, or a number after just one word.
    looks_like_data = (
        rf"(?<!\w){_NUMBER}\s+{_NUMBER}|(?<!\w)(\d*|\w)\.\d|[=\[]\s*[-+.\d]|^\S+ {_NUMBER}$"
    )
    begins_with_a_letter = bool(re.match(r'[#"]?[^\W\d]', line))
    return begins_with_a_letter and not re.search(looks_like_data, line)


def _parse_row(line: str) -> list[float]:
    """Return a line's numbers. One separator must part them all: semicolons, commas or spaces."""
    separator = next((x for x in (";", r",\s+", ",") if re.search(x, line)), r"\s+")
    cells = [cell.strip().strip('"') for cell in re.split(separator, line)]
    for cell in cells:
        if not re.fullmatch(_NUMBER, cell):
            message = f"{checks.short_repr(cell)} is not a number"
            if "," in cell:
                message += "; write decimals with a point, and no thousands' commas"
            raise ValueError(message)
    values = list(map(float, cells))
    # In a sorted row, such as 100,200,300, the commas are taken to part the numbers.
    is_sorted = len(values) > 2 and sorted(values) in (values, values[::-1])
    if not is_sorted and re.search(r"(?<![\d.])\d{1,3},\d{3}(?!\d)", line):
        raise ValueError("a comma could mark thousands; put a space after each that parts numbers")
    return values


def _is_pandas_header(lines: list[str], values: list[float]) -> bool:
    """Return whether the first line is the 0 with which pandas heads a column that has no name.

    A first 0 is taken for that if the other values fall, or if one is written as a float such as
    2.0, since the number zero would then be 0.0.
    """
    if lines[0].strip('"') != "0" or len(lines) == 1:
        return False
    rest = values[1:]
    is_falling = rest == sorted(rest, reverse=True) and rest[0] > rest[-1]
    return is_falling or any(line.endswith(".0") for line in lines)


def _parse_text(text: str) -> Array:
    """Return the numbers of a text that has one row, one column or a list in brackets, under any
    titles. `# ` begins a comment."""
    lines: dict[int, str] = {}  # Those that hold data, by their numbers in the file.
    for number, raw_line in enumerate(text.replace("−", "-").splitlines(), 1):
        line = re.sub(r"(^|\s)#{1,2}(\s.*|$)", "", raw_line).strip().rstrip(",; \t")
        if all(above == '""' for above in lines.values()) and _is_title(line):
            lines.clear()  # An empty cell above a title is no missing number.
        elif line:
            lines[number] = line
    texts = list(lines.values())
    is_a_list = bool(texts) and texts[0].startswith("[") and texts[-1].endswith("]")
    rows: list[list[float]] = []
    for number, line in lines.items():
        try:
            if cells := line.strip("[], ") if is_a_list else line:
                rows.append(_parse_row(cells))
            if len(rows) > 1 and max(len(rows[0]), len(rows[-1])) > 1 and not is_a_list:
                raise ValueError("it must be one row or one column, with decimal points")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    values = [value for row in rows for value in row]
    if not values:
        raise ValueError("it holds no number")
    inner_lists = sum(line.count("[") for line in texts) - 1
    if is_a_list and 1 < inner_lists < len(values):
        raise ValueError("it must be one row or one column, and not a matrix")
    if _is_pandas_header(texts, values):
        return np.array(values[1:])
    if texts[0].strip('"') == "0":
        raise ValueError(
            f"line {min(lines)}: 0 could be a header; write 0.0 if it is an eigenvalue, or else "
            "delete it"
        )
    return np.array(values)


def _read_file(path: Path) -> Array:
    """Return the numbers of a .npy or a text file, or raise a `ValueError` that names the file."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is past the limit of {_MAX_BYTES:,} bytes")
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                values = np.atleast_1d(np.lib.format.read_array(file, allow_pickle=False).squeeze())
        else:
            values = _parse_text(path.read_text(encoding="utf-8-sig"))
        if values.ndim > 1:
            raise ValueError("it must be one row or one column, and not a matrix")
    except OSError as error:
        raise ValueError(f"{checks.short_repr(str(path))}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is neither UTF-8 text nor .npy") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return values


def load(source: Any) -> Array:
    """Return the eigenvalues in a list or a file, with 0 for any that rounding made negative."""
    if isinstance(source, str | os.PathLike):
        source = _read_file(checks.path("the spectrum's file", source))
    values = checks.finite_array("the eigenvalues", source, ndim=1, maximum=_MAX_EIGENVALUES)
    if values.min() < -_NEGATIVE_TOLERANCE * values.max():
        raise ValueError(f"a covariance has no negative eigenvalue, such as {values.min():g}")
    return np.asarray(values.clip(0))
