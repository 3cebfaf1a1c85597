"""Whether a user's Dataset still holds the runs that its provenance describes.

xarray keeps the first Dataset's attributes when it joins several, so they may describe only a part.
"""

import numpy as np
import xarray as xr

from sgdlimit.problem.language.equations import graph_of
from sgdlimit.storage import provenance


def are_the_same_runs(given: xr.Dataset, made: xr.Dataset) -> bool:
    """Up to rounding, wherever both have the seed and the step."""
    if not {"seed", "step"} <= set(given.coords):
        return True
    given = given.expand_dims([each for each in ("seed", "time") if each not in given.dims])
    seeds = made.indexes["seed"].get_indexer(given["seed"].values)
    steps = np.ravel(given["step"])
    records = made["step"].values.searchsorted(steps).clip(max=made.sizes["time"] - 1)
    is_shared = made["step"].values[records] == steps

    def is_whole(name: str) -> bool:
        units = [axis for axis in made[name].dims if axis not in ("seed", "time")]
        return name in given and all(given.sizes.get(x) == made.sizes[x] for x in units)

    # The state is the run itself. A risk also depends on how its average was computed.
    state = ["Q", "M", *graph_of(provenance.read_case(made.attrs)[0].model).changes]
    for name in list(filter(is_whole, state)) or filter(is_whole, ["risk"]):
        other = made[name].variable.isel(seed=seeds[seeds >= 0], time=records[is_shared])
        own = given[name].variable.isel(seed=seeds >= 0, time=is_shared)
        values = own.transpose(..., *other.dims).values
        values = np.where(np.isnan(values), np.inf, values)  # Version 0.1 had NaN for divergence.
        if not np.allclose(values, other, rtol=1e-6, atol=1e-9):
            return False
    return True


def require_the_same_runs(given: xr.Dataset | xr.DataTree, made: xr.Dataset) -> None:
    """Refuse a result, or a study's case, whose runs differ from those that were made again."""
    if isinstance(given, xr.DataTree):
        kept = given["sgd"].to_dataset() if "sgd" in given.children else xr.Dataset()
        given = kept.assign_coords(step=given["step"].variable)
    if not are_the_same_runs(given, made):
        raise ValueError(
            "this result's values are not those that its provenance gives here. If it was joined "
            "from several results, give each of them apart. If it is from an earlier version, its "
            "step may have changed since, and on another machine rounding may lead to other runs "
            "of the same law; simulate them afresh"
        )
