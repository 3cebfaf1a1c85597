"""Studies without Snakemake: running one, judging it again, and making its runs again."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from sgdlimit import checks, machine, studies
from sgdlimit.analysis import table
from sgdlimit.analysis.result import Result
from sgdlimit.api import notices
from sgdlimit.config import schema
from sgdlimit.costs import memory
from sgdlimit.execution import in_memory, staleness
from sgdlimit.execution.cluster.execute import Pool
from sgdlimit.runs.description import from_description
from sgdlimit.storage import provenance, selection, store, variables

# A study as `load` gives it, or a path for `load`.
AnyStudy: TypeAlias = xr.DataTree | str | os.PathLike[str]


def _open(path: str | os.PathLike[str]) -> store.StoredStudy:
    try:
        found = store.StoredStudy(path)
    except OSError as error:
        raise ValueError(f"{checks.short_repr(path)} cannot be opened: {error.strerror}") from None
    folder = found.path.parent
    reason = (
        staleness.why_out_of_date(folder, found.settings) if found.path.name == store.NAME else ""
    )
    if reason:
        notices.warn(f"the results in {folder} are out of date: {reason}")
    return found


def load(path: str | os.PathLike[str], **wanted: Any) -> xr.DataTree:
    """Open a finished study. Values are read only when they are used.

    It warns if the study's config has changed since. Reading a damaged array raises an error that
    names it.

    Parameters
    ----------
    path
        The study's folder, or its store.
    **wanted
        Choose cases as in `select`, and then only those are opened.

    Returns
    -------
    xarray.DataTree
        A child for each case, with the groups `runs`, `sgd` and `ode`.

    Examples
    --------
    After ``sgdlimit init`` and ``sgdlimit run``, in that folder:

    >>> import sgdlimit as sl
    >>> (case,) = sl.load("results/first", d=256, gamma=4).children.values()
    >>> case["runs"].error.shape
    (32,)
    """
    return _open(path).tree(wanted)


def tree(study: AnyStudy) -> xr.DataTree:
    if isinstance(study, str | os.PathLike):
        return load(study)
    checks.instance("study", study, xr.DataTree, "a study from load or sweep, or its path")
    if "format_version" not in study.attrs and "provenance" in study.attrs:
        raise ValueError(
            "this is one case of a study; choose cases with select, which keeps a study"
        )
    store.check_format(study.attrs, "this tree")
    if lacking := set(json.loads(study.attrs["cases"])) - set(study.children):
        raise ValueError(f"this tree lacks its case {min(lacking)}; choose cases with select")
    return study


def select(study: AnyStudy, **wanted: Any) -> xr.DataTree:
    """Keep only some of a study's cases.

    Parameters
    ----------
    study
        A result of `load` or `sweep`, or a finished study's path.
    **wanted
        For any of the cases' parameters, a value or a list of values.

    Returns
    -------
    xarray.DataTree
        The study with the cases that have those values.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> len(study.children), len(sl.select(study, d=256).children)
    (2, 1)
    """
    if isinstance(study, str | os.PathLike):
        return load(study, **wanted)
    study = tree(study)
    chosen = selection.matching_cases(study.attrs, wanted)
    return store.subtree(study.attrs, {name: study.children[name] for name in chosen})


def sweep(
    *,
    client: Any = None,
    progress: bool = True,
    limits: Mapping[str, float] | None = None,
    **settings: Any,
) -> xr.DataTree:
    """Run a study in memory. Nothing is cached, and Ctrl-C stops it.

    Parameters
    ----------
    client
        A Dask client, whose workers then do the work. They need sgdlimit, but no shared files.
    progress
        Whether to show a bar.
    limits
        A config's `limits` block.
    **settings
        A study's keys in a config. `kind` is "sweep" unless given.

    Returns
    -------
    xarray.DataTree
        The study, as `load` would give it.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> sorted(case.attrs["d"] for case in study.children.values())
    [64, 256]
    """
    pool = None
    if client is not None:
        import distributed

        pool = Pool(checks.instance("client", client, distributed.Client, "a Dask Client"))
    if not (progress is None or isinstance(progress, int | np.bool_)):
        raise ValueError(f"progress must be True or False, not {checks.short_repr(progress)}")
    data = {"studies": {"sweep": schema.merge({"kind": "sweep"}, settings)}, "limits": limits}
    try:
        (study,) = schema.parse(data).studies.values()
    except ValueError as error:
        message = str(error).replace("studies.sweep.", "").replace("studies.sweep: ", "")
        raise ValueError(message) from None
    machine.require_memory("the sweep", sum(memory.disk_bytes(case) for case in study.cases))
    results = in_memory.run(study, pool, functools.partial(notices.progress, shown=bool(progress)))
    return xr.open_datatree(results, engine="zarr")  # type: ignore[arg-type]


def _grid_or_tree(study: AnyStudy) -> store.StoredStudy | xr.DataTree:
    """A grid is quicker to read with no tree, which takes milliseconds for each case."""
    if not isinstance(study, str | os.PathLike):
        return tree(study)
    found = _open(study)
    return found if found.is_grid else found.tree({})


def _results(found: store.StoredStudy | xr.DataTree) -> list[Result]:
    if isinstance(found, store.StoredStudy):
        entries = found.grid_cases.entries.items()
        return [
            Result(from_description(each["case"]), found.arrays(name)) for name, each in entries
        ]
    nodes = (found.children[name] for name in json.loads(found.attrs["cases"]))
    return [Result(provenance.read_case(node.attrs)[0], node) for node in nodes]


def _study(found: store.StoredStudy | xr.DataTree) -> studies.Study:
    return studies.parse(json.loads(found.attrs["provenance"])["study"]).as_stored()


def dataset(study: AnyStudy) -> xr.Dataset:
    """Line a study's cases up in one Dataset, whose values are read only when they are used.

    Parameters
    ----------
    study
        As in `select`.

    Returns
    -------
    xarray.Dataset
        It has a dimension for each swept key, or `case` if the cases are not a grid, and then
        `seed` and `record`. A record has one `nominal_time`, and for each case the exact `time` of
        its step. What a case lacks is NaN, such as the Q of a seed that was not kept.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> sl.dataset(study).risk.dims
    ('d', 'seed', 'record')
    """
    found = _grid_or_tree(study)
    if isinstance(found, store.StoredStudy):
        return found.grid()
    from sgdlimit.storage import views

    results = _results(found)
    alignment = _study(found).alignment([result.case for result in results])
    nodes = [result.arrays for result in results]
    return views.cases_as_dataset(alignment, nodes, {"provenance": found.attrs["provenance"]})


def opened(given: AnyStudy) -> tuple[studies.Study, list[Result]]:
    """The study that was run, and the results of those of its cases that are given."""
    found = _grid_or_tree(given)
    return _study(found), _results(found)


def _until(results: list[Result], horizon: float | None) -> list[Result]:
    if horizon is None:
        return results
    return [result.until(checks.real("horizon", horizon, 0)) for result in results]


def require_whole(study: studies.Study, results: list[Result]) -> None:
    needed = [result for result in results if study.is_needed(result.case)]
    if not study.accepts_subsets and len(needed) < sum(map(study.is_needed, study.cases)):
        raise ValueError(f"a study of the kind {study.kind!r} needs all of its cases for this")


def _table(rows: list[dict[str, Any]], dim: str, index: Iterable[str]) -> xr.Dataset:
    frame = pd.DataFrame(rows)
    columns = {key: (dim, frame[key].to_numpy()) for key in frame}
    dataset = xr.Dataset(columns, {dim: list(index)})
    for name, variable in dataset.variables.items():
        variable.attrs["long_name"] = variables.column_meaning(str(name))
    return dataset


def summary(study: AnyStudy, *, horizon: float | None = None) -> xr.Dataset:
    """Sum up each of a study's cases.

    Parameters
    ----------
    study
        As in `select`.
    horizon
        Use only the records up to this time.

    Returns
    -------
    xarray.Dataset
        The columns of cases.csv, over the dimension `case`.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> sl.summary(study).steps.values
    array([ 512, 2048])
    """
    _, whole = opened(study)
    with np.errstate(all="ignore"):
        rows = table.rows(_until(whole, horizon))
    for row in rows:
        del row["case"]
    return _table(rows, "case", [result.case.identity.name for result in whole])


def refit(study: AnyStudy, *, horizon: float | None = None) -> xr.Dataset:
    """Judge a study's claims again.

    Parameters
    ----------
    study
        As in `select`. Only `rate` and `floors` can be judged on some of their cases.
    horizon
        Use only the records up to this time.

    Returns
    -------
    xarray.Dataset
        The fields of claims.json, over the dimension `claim`.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(kind="rate", gamma_eff=1, d=[256, 4096], seeds=2048, progress=False)
    >>> sl.refit(study).sel(claim="exponent_d").verdict.item()
    'confirmed'
    """
    kind, results = opened(study)
    results = _until(results, horizon)
    require_whole(kind, results)
    with np.errstate(all="ignore"):
        records = [
            claim.record() | claim.measured._asdict() for claim in kind.reported_claims(results)
        ]
    if not records:
        raise ValueError(f"these cases of a {kind.kind!r} study make no claim; try kind='rate'")
    for record in records:
        record["estimate"] = record.pop("value")
    return _table(records, "claim", [record.pop("name") for record in records])
