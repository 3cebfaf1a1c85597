"""The kernels' operations on small matrices, against LAPACK's."""

import numpy as np
import pytest

from sgdlimit.kernels.cpu import Kernel
from sgdlimit.kernels.lanes import WIDTH
from sgdlimit.kernels.linear_algebra import triangularize


# These have one reflection, more rows than one pass takes, and too many to be written out.
@pytest.mark.parametrize(("first", "rows", "columns"), [(1, 2, 3), (2, 12, 15), (3, 22, 23)])
def test_reflections_give_the_triangle_of_a_qr_decomposition(first, rows, columns):
    matrices = np.random.default_rng(rows).standard_normal((WIDTH, rows, columns))
    matrices[:, :first] = np.tril(matrices[:, :first])
    matrices[0, first] = 0  # A row of zeros has no mirror.
    lanes = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    Kernel(lambda x: triangularize(x.in_lanes(), first, rows, x.shape[1]))(lanes)
    for before, after in zip(matrices, lanes.transpose(2, 0, 1), strict=True):
        assert not np.triu(after, 1).any()
        np.testing.assert_allclose(after @ after.T, before @ before.T, atol=1e-12)
        if before[first].any():  # The signs must agree too, since a seed's run depends on them.
            np.testing.assert_allclose(after[:, :rows], np.linalg.qr(before.T, "r").T, atol=1e-12)
