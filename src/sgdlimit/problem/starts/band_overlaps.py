"""A start's overlaps in each band of a spectrum.

A *band* is the set of an input's coordinates that share one eigenvalue s_n of its covariance. With
W_n for all units' weights on band n, the band's overlaps are Ω_n = W_nᵀW_n/d. The covariance of the
units' *fields*, w·x/√d, is then Ω = Σ_n s_n Ω_n. Wherever no band is named, overlaps are that sum.

Engines and the ODE need each Ω_n, but most starts give only Ω. `spread` then chooses the Ω_n, so
that each band has its share of the *signal*, which is the variance of a teacher's field.
"""

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.keys.spectrum import Bands
from sgdlimit.problem.starts import gram_matrices, overlaps
from sgdlimit.problem.starts.gram_matrices import triangular_factor
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array


def field_covariance(band_blocks: Array, bands: Bands) -> Array:
    """Return Σ_n s_n times band n's block of overlaps. Two entries that are equal in every band are
    exactly equal in the sum, so identical students stay identical."""
    return np.asarray((bands.eigenvalues[:, None, None] * band_blocks).sum(axis=0))


class BandedOverlaps(Overlaps):
    """Overlaps that are the fields' covariances, with each band's own overlaps as `parts`."""

    parts: Overlaps

    def __init__(self, parts: Overlaps, bands: Bands) -> None:
        Q, M, P = (field_covariance(block, bands) for block in (parts.Q, parts.M, parts.P))
        super().__init__(Q, M, P, variables=parts.variables)
        checks.set_frozen(self, parts=parts)


def band_omegas(start: Overlaps) -> Array:
    """Return Ω_n, with the band n as its first axis. With no spectrum there is one band."""
    return start.parts.omega if isinstance(start, BandedOverlaps) else start.omega[None]


def _band_bases(rank: int, bands: Bands, generator: np.random.RandomState) -> list[Array]:
    """Return `rank` orthonormal rows, cut into a group of columns for each band that has signal.

    A group has no more columns than its band has coordinates. The first row's square is shared
    among the bands exactly as the signal is, and the others' as nearly so as they can be.
    """
    assert bands.sizes is not None
    parts = []
    for share, size in zip(bands.signal, bands.sizes, strict=True):
        if share > 0 and size >= rank:
            parts.append(np.sqrt(share) * np.eye(rank))
        elif share > 0:
            rows = np.vstack([np.ones(size), generator.standard_normal((rank - 1, size))])
            parts.append(np.sqrt(share / size) * rows)
    # QR makes the rows orthonormal. The first is a unit vector already, so only its sign can
    # change, and the signs of r's diagonal undo that.
    q, r = np.linalg.qr(np.hstack(parts).T)
    ends = np.cumsum([part.shape[1] for part in parts])
    return np.split((q * np.copysign(1, r.diagonal())).T, ends[:-1], axis=1)


def spread(gram: Array, bands: Bands, generator: np.random.RandomState) -> Array:
    """Return an Ω_n for each band, such that the fields' covariance is `gram`.

    Each band contributes its share of the signal times `gram`, if all have as many coordinates as
    `gram` has directions. Otherwise the small bands hold the directions between them, in a random
    frame that `generator` draws, and only the first unit is sure to have those shares exactly. The
    bands with signal must together have room for the directions, which `starts.validate` checks.
    """
    has_signal = bands.signal > 0
    contributions = bands.signal[:, None, None] * gram
    if bands.sizes is not None and bands.sizes[has_signal].min() < len(gram):
        factor = triangular_factor(gram)
        factor = factor[:, factor.any(axis=0)]
        if factor.shape[1] > bands.sizes[has_signal].min():
            rows = [factor @ basis for basis in _band_bases(factor.shape[1], bands, generator)]
            contributions[has_signal] = [band_rows @ band_rows.T for band_rows in rows]
    return np.asarray(contributions / np.where(has_signal, bands.eigenvalues, 1)[:, None, None])


def check_fit(parts: Overlaps, bands: Bands) -> None:
    """Refuse bands' overlaps that no weights have with this spectrum."""
    if len(parts.Q) != len(bands.eigenvalues):
        raise ValueError(
            f"the start has {len(parts.Q)} bands, but the spectrum has {len(bands.eigenvalues)}"
        )
    if bands.sizes is None:
        return
    for number, (omega, size) in enumerate(zip(parts.omega, bands.sizes, strict=True)):
        if (rank := gram_matrices.rank_in_single_precision(omega)) > size:
            raise ValueError(
                f"the start has rank {rank} in band {number}, which has {size} coordinates"
            )


def triangular_factors(start: Overlaps, bands: Bands) -> Array:
    """Return a lower triangular factor of Ω, with the teachers first.

    For `BandedOverlaps`, return a factor of each Ω_n, along a first axis. Its non-zero columns are
    moved to the front, and are no more than the band's size, which must be known.
    """
    if not isinstance(start, BandedOverlaps):
        return overlaps.factor(start)
    assert bands.sizes is not None
    grams = np.roll(start.parts.omega, len(start.P), axis=(1, 2))
    factors = np.zeros_like(grams)
    for factor, gram, size in zip(factors, grams, bands.sizes, strict=True):
        square_factor = triangular_factor(gram, max_columns=size)
        used = square_factor[:, square_factor.any(axis=0)]
        factor[:, : used.shape[1]] = used
    return factors
