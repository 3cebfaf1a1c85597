"""A start's overlaps in each band of a spectrum.

A band's own overlaps are Ω_n = W_nᵀW_n/d. The fields' covariance is Ω = Σ_n s_n Ω_n, for the bands'
eigenvalues s_n. Wherever no band is named, overlaps are that sum.
"""

import numpy as np

from sgdlimit import checks
from sgdlimit.problem.keys.spectrum import Bands
from sgdlimit.problem.starts import gram_matrices, overlaps
from sgdlimit.problem.starts.gram_matrices import triangular_factor
from sgdlimit.problem.starts.overlaps import Overlaps
from sgdlimit.problem.state import Array


def field_covariance(of_bands: Array, bands: Bands) -> Array:
    """The fields' covariance. Entries that are equal in each band are exactly so in the sum."""
    return np.asarray((bands.eigenvalues[:, None, None] * of_bands).sum(axis=0))


class BandedOverlaps(Overlaps):
    """The fields' overlaps, together with the `parts` that they are the sum of."""

    parts: Overlaps

    def __init__(self, parts: Overlaps, bands: Bands) -> None:
        Q, M, P = (field_covariance(block, bands) for block in (parts.Q, parts.M, parts.P))
        super().__init__(Q, M, P, variables=parts.variables)
        checks.set_frozen(self, parts=parts)


def band_omegas(start: Overlaps) -> Array:
    """Ω_n, over the bands. With no spectrum there is one."""
    return start.parts.omega if isinstance(start, BandedOverlaps) else start.omega[None]


def _frames(rank: int, bands: Bands, generator: np.random.RandomState) -> list[Array]:
    """For each band that the inputs reach, its columns of `rank` orthonormal rows.

    The first row has the signal's shares exactly. The others have them as nearly as they can.
    """
    assert bands.sizes is not None
    parts = []
    for share, size in zip(bands.signal, bands.sizes, strict=True):
        if share > 0 and size >= rank:
            parts.append(np.sqrt(share) * np.eye(rank))
        elif share > 0:
            rows = np.vstack([np.ones(size), generator.standard_normal((rank - 1, size))])
            parts.append(np.sqrt(share / size) * rows)
    q, r = np.linalg.qr(np.hstack(parts).T)
    ends = np.cumsum([part.shape[1] for part in parts])
    return np.split((q * np.copysign(1, r.diagonal())).T, ends[:-1], axis=1)


def spread(gram: Array, bands: Bands, generator: np.random.RandomState) -> Array:
    """Bands' overlaps whose total is `gram`. Each band holds its share of the signal.

    That takes as many coordinates in a band as `gram` has directions. Smaller bands pool theirs.
    """
    live = bands.signal > 0
    of_fields = bands.signal[:, None, None] * gram
    if bands.sizes is not None and bands.sizes[live].min() < len(gram):
        factor = triangular_factor(gram)
        factor = factor[:, factor.any(axis=0)]
        if factor.shape[1] > bands.sizes[live].min():
            rows = [factor @ frame for frame in _frames(factor.shape[1], bands, generator)]
            of_fields[live] = [each @ each.T for each in rows]
    return np.asarray(of_fields / np.where(live, bands.eigenvalues, 1)[:, None, None])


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
    """Triangular factors, with the teachers first. For `Totals`, there is one for each band, and
    its entries are in no more columns than the band has coordinates."""
    if not isinstance(start, BandedOverlaps):
        return overlaps.factor(start)
    assert bands.sizes is not None
    grams = np.roll(start.parts.omega, len(start.P), axis=(1, 2))
    found = np.zeros_like(grams)
    for factor, gram, size in zip(found, grams, bands.sizes, strict=True):
        whole = triangular_factor(gram, most_columns=size)
        used = whole[:, whole.any(axis=0)]
        factor[:, : used.shape[1]] = used
    return found
