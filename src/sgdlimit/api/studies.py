"""Studies without Snakemake: running one, judging it again, and making its runs again."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from sgdlimit import checks, machine, studies
from sgdlimit.analysis import table
from sgdlimit.analysis.result import Result
from sgdlimit.api.models import simulate_case
from sgdlimit.config import schema
from sgdlimit.costs import memory
from sgdlimit.execution import currency, in_memory
from sgdlimit.execution.cluster.pool import Pool
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import provenance, selection, store, variables

# A study as `load` gives it, or a path for `load`.
AnyStudy: TypeAlias = xr.DataTree | str | os.PathLike[str]


def load(path: str | os.PathLike[str], **wanted: Any) -> xr.DataTree:
    """A finished study, from its folder or its store. Values are read only when they are used.

    Keywords choose cases as in `select`, and then only those are opened. It warns if the study's
    config has changed since, and reading a damaged array raises an error that names it.
    """
    try:
        found = store.Opened(path)
    except OSError as error:
        raise ValueError(f"{checks.shown(path)} cannot be opened: {error.strerror}") from None
    folder = found.path.parent
    reason = currency.caveat(folder, found.settings) if found.path.name == store.NAME else ""
    if reason:
        warnings.warn(f"the results in {folder} are out of date: {reason}", stacklevel=2)
    return found.tree(wanted)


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
    """The study with only some cases: ``select(study, gamma_eff=1, d=[256, 1024])``."""
    study = tree(study)
    chosen = selection.names(study.attrs, wanted)
    return store.subtree(study.attrs, {name: study.children[name] for name in chosen})


def sweep(
    *,
    client: Any = None,
    progress: bool = True,
    limits: Mapping[str, float] | None = None,
    **settings: Any,
) -> xr.DataTree:
    """Run a study in memory, and return it as `load` would.

    `settings` are a study's keys in a config; `kind` is "sweep" unless given. With a Dask `client`
    its workers do the work, and they need sgdlimit but no shared files. Nothing is cached.
    """
    pool = None
    if client is not None:
        import distributed

        pool = Pool(checks.instance("client", client, distributed.Client, "a Dask Client"))
    if not (progress is None or isinstance(progress, int | np.bool_)):
        raise ValueError(f"progress must be True or False, not {checks.shown(progress)}")
    data = {"studies": {"sweep": schema.merge({"kind": "sweep"}, settings)}, "limits": limits}
    try:
        (study,) = schema.parse(data).studies.values()
    except ValueError as error:
        message = str(error).replace("studies.sweep.", "").replace("studies.sweep: ", "")
        raise ValueError(message) from None
    machine.require_memory("the sweep", sum(memory.on_disk(case) for case in study.cases))
    results = in_memory.run(study, pool, progress)
    return xr.open_datatree(results, engine="zarr")  # type: ignore[arg-type]


def opened(
    study_tree: xr.DataTree, horizon: float | None = None
) -> tuple[studies.Study, list[Result]]:
    """The study that made the tree, and the results of the cases that it holds."""
    study = studies.parse(json.loads(study_tree.attrs["provenance"])["study"])
    results = []
    for name in json.loads(study_tree.attrs["cases"]):
        node = study_tree.children[name]
        case, _ = provenance.read(node.attrs)
        results.append(Result(case, node))
    if horizon is not None:
        results = [result.until(checks.real("horizon", horizon, 0)) for result in results]
    return study, results


def require_whole(study: studies.Study, results: list[Result]) -> None:
    if not study.divisible and len(results) < len(study.cases):
        raise ValueError(f"a study of the kind {study.kind!r} needs all of its cases for this")


def _table(rows: list[dict[str, Any]], dim: str, index: Iterable[str]) -> xr.Dataset:
    frame = pd.DataFrame(rows)
    columns = {key: (dim, frame[key].to_numpy()) for key in frame}
    dataset = xr.Dataset(columns, {dim: list(index)})
    for name, variable in dataset.variables.items():
        variable.attrs["long_name"] = variables.column(str(name))
    return dataset


def summary(study: AnyStudy, *, horizon: float | None = None) -> xr.Dataset:
    """The columns of cases.csv over the dimension `case`, up to `horizon` if that is given."""
    study = tree(study)
    _, results = opened(study, horizon)
    with np.errstate(all="ignore"):
        rows = [table.row(result) for result in results]
    for row in rows:
        del row["case"]
    return _table(rows, "case", json.loads(study.attrs["cases"]))


def refit(study: AnyStudy, *, horizon: float | None = None) -> xr.Dataset:
    """The study's claims over the dimension `claim`, judged on the cases that the tree holds, and
    up to `horizon` if that is given."""
    kind, results = opened(tree(study), horizon)
    require_whole(kind, results)
    with np.errstate(all="ignore"):
        records = [claim.record() | claim.measured._asdict() for claim in kind.claims(results)]
    if not records:
        raise ValueError(f"these cases of a {kind.kind!r} study make no claim; try kind='rate'")
    for record in records:
        record["estimate"] = record.pop("value")
    return _table(records, "claim", [record.pop("name") for record in records])


def rebuild(
    run: xr.DataTree | xr.Dataset, *, seeds: Iterable[int] | int | None = None
) -> xr.Dataset:
    """Run SGD again from the provenance of a study's case, or of a result of `simulate`.

    By default, for the seeds whose Q and M it holds. Any other seed of the case may be asked for.
    """
    if not isinstance(run, xr.DataTree | xr.Dataset):
        raise ValueError(
            f"run must be a study's case or a result of simulate, not {checks.shown(run)}"
        )
    case, numerics = provenance.read(run.attrs)
    if numerics != NUMERICS:
        raise ValueError(
            f"this was made with version {numerics} of the numerics, and {NUMERICS} gives other "
            "numbers; install the sgdlimit that its provenance names"
        )
    if seeds is None:
        seeds = np.ravel(run["seed"]) if "seed" in run.coords else case.keep
    return simulate_case(case, checks.seeds(seeds))
