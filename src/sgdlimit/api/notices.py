"""What a public function tells its user beside its result: warnings, refusals and progress.

A *reason* is a message, or "" if there is nothing to say, as `runs/diagnostics.py` returns them.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator

from tqdm import tqdm

from sgdlimit.theory.progress import Report

_BAR_DELAY_SECONDS = 5


def warn(*reasons: str) -> None:
    """Warn of each reason that is not empty, at the user's line that called into the package."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("sgdlimit."):
        frame = frame.f_back
        level += 1
    for reason in filter(None, reasons):
        warnings.warn(reason, stacklevel=level)


def refuse(*reasons: str) -> None:
    """Raise a ValueError with the first reason that is not empty, if there is one."""
    if reason := next(filter(None, reasons), ""):
        raise ValueError(reason)


@contextlib.contextmanager
def progress(
    title: str, patience: float = _BAR_DELAY_SECONDS, shown: bool = True
) -> Iterator[Report]:
    """Yield a function that takes the fraction of the work that is done, and shows it as a bar.

    The bar appears only once the work has taken `patience` seconds, and never moves back.
    """
    bar = tqdm(
        total=1 + 1e-9,  # Rounding must not take the sum of the updates past the total.
        desc=title,
        bar_format="{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} gone, {remaining} left",
        delay=patience,
        miniters=0,
        mininterval=1,
        disable=not shown,
    )
    with bar:

        def report(fraction: float) -> None:
            bar.update(max(fraction - bar.n, 0))

        yield report
