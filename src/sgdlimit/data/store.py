"""A study's Zarr store: one writer, a group for each case. docs/data.md gives the format."""

import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.codecs import ZstdCodec

from sgdlimit import checks
from sgdlimit.case import NUMERICS, Case
from sgdlimit.data import provenance, variables
from sgdlimit.model import Arrays

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 1
NAME = "trajectories.zarr"
_CHUNK_BYTES = 2**22

# For a case: the ODEs that its seeds share, and its seeds' results, in order, some at a time.
Source = Callable[[Case], tuple[Arrays, Iterable[Arrays]]]


def _create(node: zarr.Group, path: str, shape: tuple[int, ...], dtype: Any) -> "zarr.Array[Any]":
    dims, meaning = variables.describe(path.rpartition("/")[2], len(shape))
    chunks, room = [], _CHUNK_BYTES // 8
    for size in reversed(shape):
        chunks.append(max(1, min(size, room)))
        room //= max(size, 1)
    return node.create_array(
        path,
        shape=shape,
        dtype=dtype,
        chunks=tuple(reversed(chunks)),
        chunk_key_encoding={"name": "default", "separator": "."},  # No folder for each axis.
        compressors=ZstdCodec(level=1, checksum=True),
        fill_value=np.nan if np.dtype(dtype).kind == "f" else 0,
        dimension_names=dims,
        attributes={"long_name": meaning},
    )


def _with_totals(case: Case, part: Arrays) -> Arrays:
    risk = part["runs/risk"]
    totals = {"runs/diverged": np.isnan(risk[:, -1]), "runs/diverged_at": case.diverged_at(risk)}
    if case.odes:
        distance = np.maximum(part["runs/distance_Q"], part["runs/distance_M"]).max(axis=1)
        totals["runs/error"] = np.where(np.isnan(distance), np.inf, distance)
    return part | totals | {"sgd/risk": risk}


def _write_case(root: zarr.Group, case: Case, shared: Arrays, parts: Iterable[Arrays]) -> None:
    attributes = provenance.attributes(case) | {"coordinates": "step"}
    node = root.create_group(case.name, attributes=attributes)
    arrays: dict[str, zarr.Array[Any]] = {}
    done = 0
    for part in (_with_totals(case, part) for part in parts):
        count = len(part["runs/risk"])
        for path, values in (part | {"runs/seed": np.arange(done, done + count)}).items():
            rows = case.seeds if path.startswith("runs/") else case.keep
            if done < rows:
                if path not in arrays:
                    arrays[path] = _create(node, path, (rows, *values.shape[1:]), values.dtype)
                arrays[path][done : min(rows, done + count)] = values[: rows - done]
        done += count
    if done != case.seeds:
        raise RuntimeError(f"{case} has {done} runs, not {case.seeds}")
    kept = {path.partition("/")[0] for path in arrays} - {"runs"}
    whole = shared | {f"{group}/seed": np.arange(case.keep) for group in kept}
    for path, values in (whole | {"time": case.time, "step": np.array(case.steps)}).items():
        _create(node, path, np.shape(values), values.dtype)[...] = values


def write(store: Store | Path, study: Mapping[str, Any], cases: list[Case], source: Source) -> None:
    """Write the store. At a path, it appears only once it is whole."""
    if isinstance(store, Path):
        partial = store.with_name(f".{store.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            write(zarr.storage.LocalStore(partial), study, cases, source)
            partial.rename(store)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return
    record = {"study": study, "numerics": NUMERICS, "versions": provenance.versions()}
    index = {case.name: provenance.parameters(case) for case in cases}
    attributes = {
        "format_version": FORMAT,
        "provenance": json.dumps(record),
        "cases": json.dumps(index),
    }
    root = zarr.create_group(store, attributes=attributes)
    for case in cases:
        _write_case(root, case, *source(case))
    with warnings.catch_warnings():  # xarray wants this, though Zarr's standard has yet to add it.
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(store)


def _location(path: str | os.PathLike[str]) -> Path:
    given = Path(path).expanduser()
    found = given if (given / "zarr.json").exists() else given / NAME
    if not (found / "zarr.json").exists():
        raise ValueError(f"{given} is neither a finished study's folder nor its {NAME}")
    return found


def open_root(path: str | os.PathLike[str]) -> zarr.Group:
    root = zarr.open_group(_location(path), mode="r", use_consolidated=False)
    check_format(root.attrs, path)
    return root


def check_format(attrs: Mapping[Any, Any], path: object) -> None:
    version = attrs.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by sgdlimit: it has no format_version")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format version {version}, and this sgdlimit reads up to {FORMAT}: "
            "upgrade sgdlimit to open it"
        )


def _names(attrs: Mapping[Any, Any], wanted: Mapping[str, Any]) -> list[str]:
    """The cases whose parameters have the wanted values, or one of a list of them."""
    cases: dict[str, dict[str, Any]] = json.loads(attrs["cases"])
    known = list(dict.fromkeys(key for case in cases.values() for key in case))

    def same(have: Any, want: Any) -> bool:
        if isinstance(have, float) and not isinstance(want, str):
            return math.isclose(have, want, rel_tol=1e-9)
        return bool(have == want)

    for key, values in wanted.items():
        checks.choice("parameter", key, known)
        for want in (values := np.ravel(values).tolist()):
            if not any(same(case.get(key), want) for case in cases.values()):
                there = sorted({case[key] for case in cases.values() if key in case})
                raise ValueError(f"no case has {key} = {want!r}; those left have {there}")
        cases = {n: c for n, c in cases.items() if any(same(c.get(key), v) for v in values)}
    return list(cases)


def _subtree(attrs: Mapping[Any, Any], nodes: dict[str, "xr.DataTree"]) -> "xr.DataTree":
    import xarray as xr

    index = json.loads(attrs["cases"])
    listed = {"cases": json.dumps({name: index[name] for name in nodes})}
    return xr.DataTree(xr.Dataset(attrs={**attrs, **listed}), children=nodes)


def load(path: str | os.PathLike[str], **wanted: Any) -> "xr.DataTree":
    """A finished study, from its folder or its store. Values are read only when they are used.

    Keywords choose cases as in `select`, and then only those are opened.
    """
    import xarray as xr

    attrs, location = open_root(path).attrs.asdict(), _location(path).resolve()
    if not wanted:
        return xr.open_datatree(location, engine="zarr")
    options: dict[str, Any] = {"engine": "zarr", "consolidated": False}
    return _subtree(
        attrs, {n: xr.open_datatree(location / n, **options) for n in _names(attrs, wanted)}
    )


def select(study: "xr.DataTree", **wanted: Any) -> "xr.DataTree":
    """The study with only some cases: ``select(study, gamma_eff=1, d=[256, 1024])``."""
    check_format(study.attrs, "this tree")
    return _subtree(study.attrs, {n: study.children[n] for n in _names(study.attrs, wanted)})
