"""The eigenvalues of the inputs' covariance. Coordinates that share one are a *band*."""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.keys import eigenvalue_files
from sgdlimit.problem.state import Array

MOST_BANDS = 10_000
FILE_ENDING = r"\.[A-Za-z]{2,}$"  # A config tells a path from a number by this.
_STEEPEST = 10
_BANDS_ERROR = 0.006  # The share by which a power law's default bands may move the risk.
_SUMMED_ONE_BY_ONE = 4096
_LISTED = 6  # The most bands that a spectrum's label shows.


class Bands(NamedTuple):
    """Each array is over the bands."""

    eigenvalues: Array
    shares: Array  # Each band's share of the coordinates.
    signal: Array  # The shares of a teacher's field's variance, unless a start gives them.
    sizes: Array | None  # The numbers of coordinates, once d is known.


class _PowerLaw(NamedTuple):
    exponent: float
    teacher_exponent: float
    ratio: float


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Spectrum:
    """The eigenvalues of the inputs' covariance. The coordinates that share one are a *band*.

    Parameters
    ----------
    values
        Each band's eigenvalue.
    shares
        The bands' relative sizes, by default equal. In dimension d, each edge between two bands is
        at the nearest whole coordinate.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> sl.Spectrum([5, 1], shares=[1, 9]).shares
    array([0.1, 0.9])
    >>> len(sl.Spectrum.power_law(1.5, ratio=2).at(1024).values)
    11
    """

    _listed: tuple[tuple[float, ...], tuple[float, ...]] | None
    _law: _PowerLaw | None
    d: int | None

    def __init__(self, values: ArrayLike, shares: ArrayLike | None = None) -> None:
        found = checks.finite_array("a spectrum's values", values, 1, MOST_BANDS)
        checks.real("each of a spectrum's values", found.min(), 0)
        checks.real("a spectrum's largest value", found.max(), 1e-50, 1e50)
        checks.real("a spectrum's least value above 0", found[found > 0].min(), 1e-100)
        sizes = np.ones(len(found))
        if shares is not None:
            sizes = checks.finite_array("shares", shares, 1, MOST_BANDS)
        if len(sizes) != len(found):
            raise ValueError(f"a spectrum of {len(found)} values needs as many shares")
        for extreme in sizes.min(), sizes.max():
            checks.real("each share", extreme, 1e-100)
        if sizes.min() == sizes.max():
            sizes = np.ones(len(found))
        if abs(sizes.sum() - 1) > 1e-12:  # So that a description gives the same spectrum again.
            sizes = sizes / sizes.sum()
        listed = tuple(found.tolist()), tuple(sizes.tolist())
        checks.set_frozen(self, _listed=listed, _law=None, d=None)

    @classmethod
    def power_law(
        cls, exponent: float, teacher_exponent: float | None = None, ratio: float | None = None
    ) -> Self:
        """Eigenvalue i of d is proportional to i^(−exponent), and their mean is 1.

        That eigenvalue times the teacher's squared weight is proportional to i^(−teacher_exponent).
        By default the two exponents are equal, and the teacher has no preferred direction. Each
        band ends at `ratio` times the i of the last, and has the mean of its eigenvalues. By
        default the bands are narrow enough that this moves the risk by less than 1%.
        """
        exponent = checks.real("exponent", exponent, 0, _STEEPEST)
        teacher = exponent if teacher_exponent is None else teacher_exponent
        teacher = checks.real("teacher_exponent", teacher, 0, _STEEPEST)
        ratio = _fine_ratio(teacher, exponent) if ratio is None else ratio
        return cls._made(None, _PowerLaw(exponent, teacher, checks.real("ratio", ratio, 1, 1e6)))

    @classmethod
    def of_eigenvalues(cls, source: ArrayLike | os.PathLike[str], ratio: float = 1) -> Self:
        """From one eigenvalue for each coordinate, in a list or in a text or .npy file.

        The bands go from the largest down. Eigenvalues within a factor of `ratio` of a band's
        largest join that band, which has their mean.
        """
        ratio = checks.real("ratio", ratio, 1, 1e6)
        rising = np.sort(eigenvalue_files.checked(source))
        bands = []
        while len(rising):
            rising, band = np.split(rising, [np.searchsorted(rising, rising[-1] / ratio)])
            bands.append(band)
            if len(bands) > MOST_BANDS:
                raise ValueError(f"these give over {MOST_BANDS:,} bands; raise ratio to join some")
        return cls([band.mean() for band in bands], [len(band) for band in bands])

    @classmethod
    def _made(cls, listed: Any, law: _PowerLaw | None, d: int | None = None) -> Self:
        made = object.__new__(cls)
        checks.set_frozen(made, _listed=listed, _law=law, d=d)
        return made

    def at(self, d: int) -> Self:
        """The spectrum as runs in dimension `d` have it. A power law has no bands without one."""
        fitted = self._made(self._listed, self._law, checks.integer("d", d))
        bands(fitted)  # It refuses a d that is too small.
        return fitted

    @property
    def values(self) -> Array:
        """The bands' eigenvalues."""
        return bands(self).eigenvalues.copy()

    @property
    def shares(self) -> Array:
        """The bands' shares of the coordinates."""
        return bands(self).shares.copy()

    def __str__(self) -> str:
        """A label. It leaves d out."""
        description = describe(self)
        if len(description.get("values", ())) > _LISTED:
            tag = hashlib.sha256(repr(description).encode()).hexdigest()[:8]
            return f"{len(description['values'])} bands, {tag}"
        return ", ".join(f"{key}={value}" for key, value in description.items())

    def __repr__(self) -> str:
        return f"<Spectrum {self}>" if self.d is None else f"<Spectrum {self}, d={self.d}>"


def _fine_ratio(a: float, b: float) -> float:
    """A root of 2, for eigenvalues that fall as i^(−b) and a signal that falls as i^(−a).

    Bands of the width h in ln i raise a linear student's risk by the share (a − 1)(a − b + 1)h²/24
    while it follows its power law. The other terms cover the time in which the last mode is learnt.
    """
    curvature = max(abs((a - 1) * (a - b + 1)), b * (b + 1 + max(b - a, 0)), 1)
    return float(2 ** (1 / math.ceil(math.log(2) / math.sqrt(24 * _BANDS_ERROR / curvature))))


def is_power_law(spectrum: Spectrum | None) -> bool:
    return spectrum is not None and spectrum._law is not None


def describe(spectrum: Spectrum) -> dict[str, Any]:
    """As plain data, with no d. `checked` is the inverse."""
    if spectrum._law is not None:
        return spectrum._law._asdict()
    assert spectrum._listed is not None
    values, shares = spectrum._listed
    if len(set(shares)) == 1:
        return {"values": list(values)}
    return {"values": list(values), "shares": list(shares)}


def as_spectrum(value: Any) -> Spectrum:
    """A spectrum from itself, from its values, from a file's path, or from a config's block."""
    if isinstance(value, Spectrum):
        return value
    if isinstance(value, str | os.PathLike):
        return Spectrum.of_eigenvalues(value)
    if not isinstance(value, Mapping):
        return Spectrum(value)
    if "values" in value and set(value) <= {"values", "shares"}:
        return Spectrum(**value)
    if "exponent" in value and set(value) <= set(_PowerLaw._fields):
        return Spectrum.power_law(**value)
    if "eigenvalues" in value and set(value) <= {"eigenvalues", "ratio"}:
        return Spectrum.of_eigenvalues(value["eigenvalues"], value.get("ratio", 1))
    raise ValueError(
        "a spectrum takes values, with any shares; or exponent, with any teacher_exponent and "
        "ratio; or eigenvalues, with any ratio"
    )


def _power_sum(exponent: float, before: int, last: int) -> float:
    """The sum of i^(−exponent) for i past `before` and up to `last`. Far terms count as an
    integral."""
    middle = min(last, max(before, _SUMMED_ONE_BY_ONE))
    near = math.fsum(i**-exponent for i in range(before + 1, middle + 1))
    span, power = math.log1p((last - middle) / (middle + 0.5)), 1 - exponent
    growth = math.expm1(power * span) / power if power else span
    return near + math.pow(middle + 0.5, power) * growth


def _power_law_bands(law: _PowerLaw, d: int) -> Bands:
    edges = [0]
    while edges[-1] < d:
        edges.append(min(max(edges[-1] + 1, round(edges[-1] * law.ratio)), d))
        if len(edges) > MOST_BANDS + 1:
            raise ValueError(f"at d = {d} this gives over {MOST_BANDS:,} bands; raise ratio")
    pairs, sizes = list(itertools.pairwise(edges)), np.diff(edges)
    traces = np.array([_power_sum(law.exponent, *pair) for pair in pairs])
    signal = np.array([_power_sum(law.teacher_exponent, *pair) for pair in pairs])
    return Bands(traces / traces.sum() * (d / sizes), sizes / d, signal / signal.sum(), sizes)


@functools.lru_cache(maxsize=256)
def bands(spectrum: Spectrum | None) -> Bands:
    """With no spectrum, there is one band."""
    if spectrum is None:
        return Bands(np.ones(1), np.ones(1), np.ones(1), None)
    d, sizes = spectrum.d, None
    if spectrum._law is not None:
        if d is None:
            raise ValueError("a power law's bands depend on d: give d, or use spectrum.at(d)")
        return _power_law_bands(spectrum._law, d)
    values, shares = np.array(spectrum._listed)
    if d is not None:
        edges = np.rint(np.cumsum(shares[:-1]) * d).astype(np.int64)
        sizes = np.diff([0, *edges.tolist(), d])
        if sizes.min() < 1:
            raise ValueError(
                f"at d = {d} the spectrum's band {sizes.argmin()} has no coordinate; "
                f"it needs about d = {1 / shares.min():.0f}"
            )
        shares = sizes / d
    return Bands(values, shares, values * shares / (values * shares).sum(), sizes)
