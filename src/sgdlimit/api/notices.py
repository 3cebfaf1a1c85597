"""What a call tells its user beside its result: warnings, and how far it has got."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator

from tqdm import tqdm

from sgdlimit.theory.progress import Report

_PATIENCE = 5  # Seconds before a bar appears.


def warn(*reasons: str) -> None:
    """Warn of each that is not empty, at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("sgdlimit."):
        frame, level = frame.f_back, level + 1
    for reason in filter(None, reasons):
        warnings.warn(reason, stacklevel=level)


def refuse(*reasons: str) -> None:
    """Raise for the first that is not empty."""
    for reason in filter(None, reasons):
        raise ValueError(reason)


@contextlib.contextmanager
def progress(title: str, patience: float = _PATIENCE, shown: bool = True) -> Iterator[Report]:
    layout = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} gone, {remaining} left"
    bar = tqdm(
        total=1 + 1e-9,
        desc=title,
        bar_format=layout,
        delay=patience,
        miniters=0,
        mininterval=1,
        disable=not shown,
    )
    with bar:

        def report(fraction: float) -> None:
            bar.update(max(fraction - bar.n, 0))

        yield report
