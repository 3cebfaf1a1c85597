"""The spectrum of the inputs' covariance, as bands of equal eigenvalues.

Engines and the theory follow the weights' inner products within each band, so their cost grows with
the number of bands, and not with the dimension d. A `Spectrum` is what the user gives: a list of
bands, or a power law. `bands` works out its arrays, rounded to whole coordinates once d is known.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sgdlimit import checks
from sgdlimit.problem.keys import eigenvalue_files, parsing
from sgdlimit.problem.state import Array

# Round limits, far outside any real use.
_MAX_BANDS = 10_000
_MAX_EXPONENT = 10
_MAX_RATIO = 1e6

_BANDING_TOLERANCE = 0.006  # The share by which a power law's default bands may move the risk.
_MAX_EXACT_TERMS = 4096  # Past this index, a power law's terms are summed as an integral.
_MAX_BANDS_SHOWN = 6  # A spectrum with more is labelled by its hash.


class Bands(NamedTuple):
    """A spectrum's bands. Each array has one entry for each band."""

    eigenvalues: Array
    shares: Array  # Each band's share of the coordinates.
    signal: Array  # Its share of the variance of a teacher's w·x/√d, unless a start gives that.
    sizes: Array | None  # Its number of coordinates, once d is known.


class _PowerLaw(NamedTuple):
    """The arguments of `Spectrum.power_law`, with its defaults filled in."""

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

    # A spectrum has one of the first two.
    _values_and_shares: tuple[tuple[float, ...], tuple[float, ...]] | None
    _law: _PowerLaw | None
    d: int | None

    def __init__(self, values: ArrayLike, shares: ArrayLike | None = None) -> None:
        eigenvalues = checks.finite_array("a spectrum's values", values, ndim=1, maximum=_MAX_BANDS)
        checks.real("each of a spectrum's values", eigenvalues.min(), minimum=0)
        checks.real("a spectrum's largest value", eigenvalues.max(), minimum=1e-50, maximum=1e50)
        checks.positive("a spectrum's least value above 0", eigenvalues[eigenvalues > 0].min())
        sizes = np.ones(len(eigenvalues))
        if shares is not None:
            sizes = checks.finite_array("shares", shares, ndim=1, maximum=_MAX_BANDS)
        if len(sizes) != len(eigenvalues):
            raise ValueError(f"a spectrum of {len(eigenvalues)} values needs as many shares")
        for extreme in sizes.min(), sizes.max():
            checks.positive("each share", extreme)
        if sizes.min() == sizes.max():  # So that all equal shares give exactly one spectrum.
            sizes = np.ones(len(eigenvalues))
        if abs(sizes.sum() - 1) > 1e-12:  # A stored spectrum's shares must not be rounded again.
            sizes = sizes / sizes.sum()
        values_and_shares = tuple(eigenvalues.tolist()), tuple(sizes.tolist())
        checks.set_frozen(self, _values_and_shares=values_and_shares, _law=None, d=None)

    @classmethod
    def power_law(
        cls, exponent: float, teacher_exponent: float | None = None, ratio: float | None = None
    ) -> Self:
        """Return the spectrum whose eigenvalue i is proportional to i^(−exponent), with the mean 1.

        That eigenvalue times the teacher's squared weight is proportional to i^(−teacher_exponent).
        By default the two exponents are equal, and the teacher has no preferred direction. Each
        band ends near `ratio` times the i of the last, and has the mean of its eigenvalues. By
        default the bands are narrow enough that this moves the risk by less than 1%.
        """
        exponent = checks.real("exponent", exponent, minimum=0, maximum=_MAX_EXPONENT)
        teacher = exponent if teacher_exponent is None else teacher_exponent
        teacher = checks.real("teacher_exponent", teacher, minimum=0, maximum=_MAX_EXPONENT)
        ratio = _default_ratio(a=teacher, b=exponent) if ratio is None else ratio
        ratio = checks.real("ratio", ratio, minimum=1, maximum=_MAX_RATIO)
        return cls._from_fields(values_and_shares=None, law=_PowerLaw(exponent, teacher, ratio))

    @classmethod
    def of_eigenvalues(cls, source: ArrayLike | os.PathLike[str], ratio: float = 1) -> Self:
        """Return a spectrum from each coordinate's eigenvalue, in a list or a text or .npy file.

        The bands go from the largest down. Eigenvalues within a factor of `ratio` of a band's
        largest join that band, which has their mean.
        """
        ratio = checks.real("ratio", ratio, minimum=1, maximum=_MAX_RATIO)
        rising = np.sort(eigenvalue_files.load(source))
        groups = []
        while len(rising):
            rising, band = np.split(rising, [np.searchsorted(rising, rising[-1] / ratio)])
            groups.append(band)
            if len(groups) > _MAX_BANDS:
                raise ValueError(f"these give over {_MAX_BANDS:,} bands; raise ratio to join some")
        return cls([band.mean() for band in groups], [len(band) for band in groups])

    @classmethod
    def _from_fields(
        cls, values_and_shares: Any, law: _PowerLaw | None, d: int | None = None
    ) -> Self:
        """Return a spectrum with these fields, which are not checked again."""
        spectrum = object.__new__(cls)
        checks.set_frozen(spectrum, _values_and_shares=values_and_shares, _law=law, d=d)
        return spectrum

    def at(self, d: int) -> Self:
        """Return the spectrum as runs in dimension `d` have it. A power law has no bands until it
        is given a dimension."""
        fitted = self._from_fields(self._values_and_shares, self._law, checks.integer("d", d))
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
        """Return a label, which leaves d out."""
        description = describe(self)
        if len(description.get("values", ())) > _MAX_BANDS_SHOWN:
            tag = hashlib.sha256(repr(description).encode()).hexdigest()[:8]
            return f"{len(description['values'])} bands, {tag}"
        return ", ".join(f"{key}={value}" for key, value in description.items())

    def __repr__(self) -> str:
        return f"<Spectrum {self}>" if self.d is None else f"<Spectrum {self}, d={self.d}>"


def _default_ratio(a: float, b: float) -> float:
    """Return the `ratio` of a power law's bands that keeps the risk within the tolerance. It is a
    root of 2. The eigenvalues fall as i^(−b), and the signal as i^(−a).

    Bands of the width h in ln i raise a linear student's risk by the share (a − 1)(a − b + 1)h²/24
    while it follows its power law. The other terms, for the time in which the last mode is learnt,
    are not derived here: `test_the_default_bands_of_a_power_law_keep_its_risk` checks them.
    """
    curvature = max(abs((a - 1) * (a - b + 1)), b * (b + 1 + max(b - a, 0)), 1)
    max_width = math.sqrt(24 * _BANDING_TOLERANCE / curvature)
    return float(2 ** (1 / math.ceil(math.log(2) / max_width)))


def is_power_law(spectrum: Spectrum | None) -> bool:
    return spectrum is not None and spectrum._law is not None


def describe(spectrum: Spectrum) -> dict[str, Any]:
    """Return the spectrum as plain data, without its d. `as_spectrum` is the inverse."""
    if spectrum._law is not None:
        return spectrum._law._asdict()
    assert spectrum._values_and_shares is not None
    values, shares = spectrum._values_and_shares
    if len(set(shares)) == 1:
        return {"values": list(values)}
    return {"values": list(values), "shares": list(shares)}


def as_spectrum(value: Any) -> Spectrum:
    """Return a `Spectrum`, from itself, its values, a file's path or a mapping of keywords."""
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


def is_file_name(text: str) -> bool:
    """Return whether a config's text is a path, which unlike a number has an ending of letters."""
    return re.search(r"\.[A-Za-z]{2,}$", text) is not None


def _parse_numbers_or_path(value: Any) -> Any:
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and is_file_name(value))
    return value if is_path else parsing.nested_numbers(value, max_depth=1)


def parse(value: Any) -> dict[str, Any]:
    """Check a spectrum in a config, whose numbers may be text, and return its description. A file
    is read now, so that its numbers are part of the study."""
    if isinstance(value, Mapping):
        keys = "values", "shares", *_PowerLaw._fields, "eigenvalues"
        entries = parsing.filled_entries(value, keys)
        value = {key: _parse_numbers_or_path(entry) for key, entry in entries.items()}
    elif not isinstance(value, Spectrum):
        value = _parse_numbers_or_path(value)
    return describe(as_spectrum(value))


def _power_sum(exponent: float, before: int, last: int) -> float:
    """Return the sum of i^(−exponent) over before < i ≤ last. The far terms are summed as the
    integral from i − ½ to i + ½, in a form that stays accurate as the exponent nears 1."""
    last_exact = min(last, max(before, _MAX_EXACT_TERMS))
    exact_sum = math.fsum(i**-exponent for i in range(before + 1, last_exact + 1))
    log_ratio = math.log1p((last - last_exact) / (last_exact + 0.5))
    power = 1 - exponent
    growth = math.expm1(power * log_ratio) / power if power else log_ratio
    return exact_sum + math.pow(last_exact + 0.5, power) * growth


def _power_law_bands(law: _PowerLaw, d: int) -> Bands:
    """Return a power law's bands in dimension d. Their edges grow by the law's ratio, and each band
    has the mean of its eigenvalues."""
    edges = [0]
    while edges[-1] < d:
        edges.append(min(max(edges[-1] + 1, round(edges[-1] * law.ratio)), d))
        if len(edges) > _MAX_BANDS + 1:
            raise ValueError(f"at d = {d} this gives over {_MAX_BANDS:,} bands; raise ratio")
    pairs = list(itertools.pairwise(edges))
    sizes = np.diff(edges)
    traces = np.array([_power_sum(law.exponent, *pair) for pair in pairs])
    signal = np.array([_power_sum(law.teacher_exponent, *pair) for pair in pairs])
    return Bands(traces / traces.sum() * (d / sizes), sizes / d, signal / signal.sum(), sizes)


@functools.lru_cache(maxsize=256)
def bands(spectrum: Spectrum | None) -> Bands:
    """Return a spectrum's bands, whose arrays are shared and must not be changed. With no spectrum,
    there is one band, of the eigenvalue 1."""
    if spectrum is None:
        return Bands(eigenvalues=np.ones(1), shares=np.ones(1), signal=np.ones(1), sizes=None)
    d = spectrum.d
    if spectrum._law is not None:
        if d is None:
            raise ValueError("a power law's bands depend on d: give d, or use spectrum.at(d)")
        return _power_law_bands(spectrum._law, d)
    values, shares = np.array(spectrum._values_and_shares)
    sizes = None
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
