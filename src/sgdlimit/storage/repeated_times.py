"""An xarray index for a Dataset in which several of the requested times fell on one step of SGD.

Its coordinate `time` then has repeats, among which pandas finds neither the nearest value nor a
list of values. `variables.dataset` gives such a Dataset this index, so that `sel` still does both.
"""

from typing import Any

import numpy as np
from xarray import IndexSelResult
from xarray.indexes import PandasIndex


class RepeatedTimes(PandasIndex):
    """Looks for those among only the first record at each time, since the rest are copies."""

    def sel(self, labels: dict[Any, Any], method: Any = None, tolerance: Any = None) -> Any:
        (label,) = labels.values()
        is_list_of_times = np.ndim(label) > 0 and np.asarray(label).dtype != bool
        if method is None and not is_list_of_times:
            return super().sel(labels)
        firsts = np.flatnonzero(~self.index.duplicated())
        selection = PandasIndex(self.index[firsts], self.dim).sel(labels, method, tolerance)
        among_firsts = selection.dim_indexers[self.dim]
        if hasattr(among_firsts, "dims"):  # The labels had dimensions of their own.
            return IndexSelResult({self.dim: among_firsts.copy(data=firsts[among_firsts])})
        return IndexSelResult({self.dim: firsts[among_firsts]})
