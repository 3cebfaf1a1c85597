"""Selecting by time, where several of the asked times fell on one step."""

from typing import Any

import numpy as np
from xarray import IndexSelResult
from xarray.indexes import PandasIndex


class RepeatedTimes(PandasIndex):
    """pandas will not look for the nearest value in an index with repeats.

    Records at one time are the same record, so this looks among the first of each.
    """

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> Any:
        if method is None:
            return super().sel(labels)
        firsts = np.flatnonzero(~self.index.duplicated())
        found = PandasIndex(self.index[firsts], self.dim).sel(labels, method, tolerance)
        among_firsts = found.dim_indexers[self.dim]
        if hasattr(among_firsts, "dims"):  # The labels had dimensions of their own.
            return IndexSelResult({self.dim: among_firsts.copy(data=firsts[among_firsts])})
        return IndexSelResult({self.dim: firsts[among_firsts]})
