"""The public functions on studies: running one in memory, opening one, and judging it again.

A *study* is an entry of a config. It has *cases*, each of which is one model, start and dimension,
and it makes *claims* about their runs. A finished study is a Zarr *store*. Users hold it as an
xarray DataTree with a child for each case, or give its path. A study's *kind*, such as "rate",
decides its claims and figures. In a *grid*, the store holds all the cases in shared arrays.
"""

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
from sgdlimit.problem.model import Model
from sgdlimit.runs.description import from_description, parameter_rows
from sgdlimit.storage import provenance, selection, store, variables

# A study as `load` gives it, or a path for `load`.
AnyStudy: TypeAlias = xr.DataTree | str | os.PathLike[str]
# A study that is ready to read: a tree, or a store whose cases share arrays in one grid.
_Source: TypeAlias = store.StoredStudy | xr.DataTree


def _open_store(path: str | os.PathLike[str]) -> store.StoredStudy:
    """Open a study's store, and warn if it is out of date."""
    try:
        stored = store.StoredStudy(path)
    except OSError as error:
        raise ValueError(f"{checks.short_repr(path)} cannot be opened: {error.strerror}") from None
    folder = stored.path.parent
    is_from_workflow = stored.path.name == store.NAME
    if is_from_workflow and (reason := staleness.why_out_of_date(folder, stored.settings)):
        notices.warn(f"the results in {folder} are out of date: {reason}")
    return stored


def _check_tree(study: xr.DataTree) -> None:
    """Refuse anything but a whole study from `load`, `sweep` or `select`."""
    checks.instance("study", study, xr.DataTree, "a study from load or sweep, or its path")
    if "format_version" not in study.attrs and "provenance" in study.attrs:
        raise ValueError(
            "this is one case of a study; choose cases with select, which keeps a study"
        )
    store.check_format(study.attrs, "this tree")
    if missing := set(json.loads(study.attrs["cases"])) - set(study.children):
        raise ValueError(f"this tree lacks its case {min(missing)}; choose cases with select")


def _as_source(study: AnyStudy) -> _Source:
    """Return the study ready to read. A grid gets no tree, which costs milliseconds per case."""
    if not isinstance(study, str | os.PathLike):
        _check_tree(study)
        return study
    stored = _open_store(study)
    return stored if stored.is_grid else stored.tree({})


def _results(source: _Source) -> list[Result]:
    """Return the results of each case that the source holds, in the study's order."""
    if isinstance(source, store.StoredStudy):
        return [
            Result(from_description(entry["case"]), source.arrays(name))
            for name, entry in source.grid_cases.entries.items()
        ]
    nodes = (source.children[name] for name in json.loads(source.attrs["cases"]))
    return [Result(provenance.read_case(node.attrs)[0], node) for node in nodes]


def _definition(source: _Source) -> studies.Study:
    """Return the study as its config defined it, which knows its claims and its figures."""
    return studies.parse(json.loads(source.attrs["provenance"])["study"]).as_stored()


def definition_and_results(study: AnyStudy) -> tuple[studies.Study, list[Result]]:
    """Return a study as its config defined it, and the results of the cases that it still has."""
    source = _as_source(study)
    return _definition(source), _results(source)


def require_needed_cases(definition: studies.Study, results: list[Result]) -> None:
    """Refuse results that lack some of a study's cases, if its kind cannot do without them."""
    present = sum(definition.is_needed(result.case) for result in results)
    needs_all = not definition.accepts_subsets
    if needs_all and present < sum(map(definition.is_needed, definition.cases)):
        raise ValueError(f"a study of the kind {definition.kind!r} needs all of its cases for this")


def _until(results: list[Result], horizon: float | None) -> list[Result]:
    """Return the results as if the runs had stopped at `horizon`, if one is given."""
    if horizon is None:
        return results
    return [result.until(checks.real("horizon", horizon, minimum=0)) for result in results]


def _rows_as_dataset(rows: list[dict[str, Any]], dim: str, labels: Iterable[str]) -> xr.Dataset:
    """Return a variable for each column of a table, over the dimension `dim` with these labels."""
    frame = pd.DataFrame(rows)
    columns = {key: (dim, frame[key].to_numpy()) for key in frame}
    result = xr.Dataset(columns, {dim: list(labels)})
    for name, variable in result.variables.items():
        variable.attrs["long_name"] = variables.column_meaning(str(name))
    return result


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
    return _open_store(path).tree(wanted)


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
    _check_tree(study)
    chosen = selection.matching_cases(study.attrs, wanted)
    return store.subtree(study.attrs, {name: study.children[name] for name in chosen})


def model_of(study: AnyStudy, **wanted: Any) -> Model:
    """Return the model that a study ran, for `derive`, `fixed_points` or any other function.

    Parameters
    ----------
    study
        As in `select`.
    **wanted
        If the study has several models, choose the cases of one, as in `select`.

    Returns
    -------
    Model
        The one model of those cases.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], p=2, gamma=[1, 2], seeds=8, progress=False)
    >>> sl.model_of(study, gamma=2).gamma_eff
    1.0
    """
    cases = [result.case for result in _results(select(study, **wanted))]
    model, *others = dict.fromkeys(case.model for case in cases)
    if others:
        rows = parameter_rows(cases)
        keys = [key for key in rows[0] if any(row[key] != rows[0][key] for row in rows)]
        raise ValueError(
            f"these cases have {len(others) + 1} models; choose one by the keys in which the cases "
            f"differ, which are {', '.join(keys)}"
        )
    return model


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
        What a config would have under `limits`.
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
    config = {"studies": {"sweep": schema.merge({"kind": "sweep"}, settings)}, "limits": limits}
    try:
        (study,) = schema.parse(config).studies.values()
    except ValueError as error:  # The user wrote no config, so leave out the key's place in it.
        message = str(error).replace("studies.sweep.", "").replace("studies.sweep: ", "")
        raise ValueError(message) from None
    machine.require_memory("the sweep", sum(memory.disk_bytes(case) for case in study.cases))
    stored = in_memory.run(study, pool, functools.partial(notices.progress, shown=bool(progress)))
    return xr.open_datatree(stored, engine="zarr")  # type: ignore[arg-type]


def dataset(study: AnyStudy) -> xr.Dataset:
    """Line a study's cases up in one Dataset, whose values are read only when they are used.

    Parameters
    ----------
    study
        As in `select`.

    Returns
    -------
    xarray.Dataset
        The study's arrays, with a dimension for each swept key, or `case` if the cases are not a
        product of those, and then `seed` and `record`. A record has one `nominal_time`, and each
        case's exact `time`. What a case lacks is NaN, such as the Q of a seed that was not kept.

    Examples
    --------
    >>> import sgdlimit as sl
    >>> study = sl.sweep(d=[64, 256], gamma=1, seeds=8, progress=False)
    >>> sl.dataset(study).risk.dims
    ('d', 'seed', 'record')
    """
    source = _as_source(study)
    if isinstance(source, store.StoredStudy):
        return source.grid()
    from sgdlimit.storage import views

    results = _results(source)
    alignment = _definition(source).alignment([result.case for result in results])
    nodes = [result.arrays for result in results]
    return views.cases_as_dataset(alignment, nodes, {"provenance": source.attrs["provenance"]})


def summary(study: AnyStudy, *, horizon: float | None = None) -> xr.Dataset:
    """Summarise each of a study's cases in one row of a table.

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
    results = _results(_as_source(study))
    with np.errstate(all="ignore"):
        rows = table.rows(_until(results, horizon))
    for row in rows:  # A shorter horizon changes a case's name, so the stored names are used.
        del row["case"]
    return _rows_as_dataset(rows, "case", [result.case.identity.name for result in results])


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
    definition, results = definition_and_results(study)
    results = _until(results, horizon)
    require_needed_cases(definition, results)
    with np.errstate(all="ignore"):
        claims = definition.reported_claims(results)
        # A record has None for a number that is not finite, so the measured numbers replace those.
        records = [claim.record() | claim.measured._asdict() for claim in claims]
    if not records:
        raise ValueError(
            f"these cases of a {definition.kind!r} study make no claim; try kind='rate'"
        )
    for record in records:
        record["estimate"] = record.pop("value")
    names = [record.pop("name") for record in records]
    return _rows_as_dataset(records, "claim", names)
