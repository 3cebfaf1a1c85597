"""A list of eigenvalues, such as those of a data set's covariance."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.state import Array

_MOST = 10**6
_MOST_BYTES = 40 * _MOST
_ROUNDING = 1e-5  # How far below 0, over the largest, single precision can take an eigenvalue.
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# What programs write in place of a number that they lack.
_MISSING = re.compile(r"n/?a|nan|inf(inity)?|null|none|missing|#[a-z/0]+[!?]|#n/a|#{3,}", re.I)


def _is_title(line: str) -> bool:
    """Whether it is words, with no number in it that could be data."""
    cells = [cell.strip(' "') for cell in re.split(r"[,;\t=:\[(]", line)]
    if any(re.fullmatch(_NUMBER, cell) or _MISSING.fullmatch(cell) for cell in cells):
        return False
    # Two numbers in a row, a decimal, a number after = or [, or a number after just one word.
    data = rf"(?<!\w){_NUMBER}\s+{_NUMBER}|(?<!\w)(\d*|\w)\.\d|[=\[]\s*[-+.\d]|^\S+ {_NUMBER}$"
    return bool(re.match(r'[#"]?[^\W\d]', line)) and not re.search(data, line)


def _row(line: str) -> list[float]:
    """A line's numbers. One kind of separator must part them all."""
    separator = next((x for x in (";", r",\s+", ",") if re.search(x, line)), r"\s+")
    cells = [cell.strip().strip('"') for cell in re.split(separator, line)]
    for cell in cells:
        if not re.fullmatch(_NUMBER, cell):
            advice = "; write decimals with a point, and no thousands' commas" * ("," in cell)
            raise ValueError(f"{checks.short_repr(cell)} is not a number{advice}")
    values = list(map(float, cells))
    in_order = len(values) > 2 and sorted(values) in (values, values[::-1])
    if not in_order and re.search(r"(?<![\d.])\d{1,3},\d{3}(?!\d)", line):
        raise ValueError("a comma could mark thousands; put a space after each that parts numbers")
    return values


def _is_pandas_header(lines: list[str], values: list[float]) -> bool:
    """pandas heads a column that has no name with 0, and writes the number zero as 0.0."""
    if lines[0].strip('"') != "0" or len(lines) == 1:
        return False
    rest = values[1:]
    is_falling = rest == sorted(rest, reverse=True) and rest[0] > rest[-1]
    return is_falling or any(line.endswith(".0") for line in lines)


def _from_text(text: str) -> Array:
    """One row or one column, or a list in brackets, under any titles. `# ` begins a comment."""
    lines: dict[int, str] = {}
    for number, whole in enumerate(text.replace("−", "-").splitlines(), 1):
        line = re.sub(r"(^|\s)#{1,2}(\s.*|$)", "", whole).strip().rstrip(",; \t")
        if all(each == '""' for each in lines.values()) and _is_title(line):
            lines.clear()  # An empty cell above a title is no missing number.
        elif line:
            lines[number] = line
    texts = list(lines.values())
    is_a_list = bool(texts) and texts[0].startswith("[") and texts[-1].endswith("]")
    rows: list[list[float]] = []
    for number, line in lines.items():
        try:
            if inside := line.strip("[], ") if is_a_list else line:
                rows.append(_row(inside))
            if len(rows) > 1 and len(rows[0]) + len(rows[-1]) > 2 and not is_a_list:
                raise ValueError("it must be one row or one column, with decimal points")
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    values = [value for row in rows for value in row]
    if not values:
        raise ValueError("it holds no number")
    if _is_pandas_header(texts, values):
        return np.array(values[1:])
    if texts[0].strip('"') == "0":
        raise ValueError(
            f"line {min(lines)}: 0 could be a header; write 0.0 if it is an eigenvalue, or else "
            "delete it"
        )
    return np.array(values)


def _read(path: Path) -> Array:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is past the limit of {_MOST_BYTES:,} bytes")
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                found = np.squeeze(np.lib.format.read_array(file, allow_pickle=False))
        else:
            found = _from_text(path.read_text(encoding="utf-8-sig"))
        if found.ndim > 1:
            raise ValueError("it must be one row or one column, with decimal points")
    except OSError as error:
        raise ValueError(f"{checks.short_repr(str(path))}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is neither UTF-8 text nor .npy") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return found


def checked(source: Any) -> Array:
    """Eigenvalues from a list or from a file. One that rounding has taken below 0 becomes 0."""
    if isinstance(source, str | os.PathLike):
        source = _read(checks.path("the spectrum's file", source))
    values = checks.finite_array("the eigenvalues", source, 1, _MOST)
    if values.min() < -_ROUNDING * values.max():
        raise ValueError(f"a covariance has no negative eigenvalue, such as {values.min():g}")
    return np.asarray(values.clip(0))
