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


def _from_text(text: str) -> Array:
    """One row or one column, which may have a title and comments."""
    lines = [line.partition("#")[0].strip(" \t,[]") for line in text.replace("−", "-").splitlines()]
    lines = list(filter(None, lines))
    if lines and re.match(r"(?!nan\b|inf\b)\"?[^\W\d]", lines[0], re.IGNORECASE):
        del lines[0]
    if not lines:
        raise ValueError("it holds no number")
    if re.search(r"\d,\d", lines[0]) and re.search(r"\d[\s;]", lines[0]):
        raise ValueError("write decimals with a point")
    return np.loadtxt([re.sub("[,;]", " ", line) for line in lines], quotechar='"')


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
        raise ValueError(f"{checks.shown(str(path))}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path}: the file is neither UTF-8 text nor .npy") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return found


def checked(source: Any) -> Array:
    """From themselves or from a file. One that rounding has taken below 0 is 0."""
    if isinstance(source, str | os.PathLike):
        source = _read(checks.path("the spectrum's file", source))
    values = checks.finite_array("the eigenvalues", source, 1, _MOST)
    if values.min() < -_ROUNDING * values.max():
        raise ValueError(f"a covariance has no negative eigenvalue, such as {values.min():g}")
    return np.asarray(values.clip(0))
