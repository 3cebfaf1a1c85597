"""A study's Zarr store: one writer, a group for each case. docs/data.md gives the format."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
import zarr
from zarr.abc.store import Store
from zarr.codecs import ZstdCodec

from sgdlimit import checks
from sgdlimit.problem.state import OVERLAPS, Arrays
from sgdlimit.runs import description, errors, names, solutions
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import NUMERICS
from sgdlimit.storage import checksums, provenance, selection, variables
from sgdlimit.storage.files import DamagedError
from sgdlimit.storage.verified import VerifiedStore

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 1
NAME = "trajectories.zarr"
_CHUNK_BYTES = 2**22

# For a case: the ODEs that its seeds share, and its seeds' results, in order, some at a time.
Source = Callable[[Case], tuple[Arrays, Iterable[Arrays]]]


def _create(node: zarr.Group, path: str, shape: tuple[int, ...], dtype: Any) -> "zarr.Array[Any]":
    dims, meaning = variables.describe(PurePosixPath(path).name, len(shape))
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
    totals = {
        "runs/diverged": errors.diverged(risk),
        "runs/diverged_at": errors.diverged_at(risk, case.time),
    }
    if case.odes:
        distances = [part[f"runs/{names.distance(block, 'full')}"] for block in OVERLAPS]
        totals["runs/error"] = errors.error(distances)
    return part | totals | {"sgd/risk": risk}


def _write_case(root: zarr.Group, case: Case, shared: Arrays, parts: Iterable[Arrays]) -> None:
    attributes = provenance.attributes(case) | {"coordinates": "step"}
    node = root.create_group(case.identity.name, attributes=attributes)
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
    kept = {PurePosixPath(path).parent.name for path in arrays} - {"runs"}
    whole = shared | {f"{group}/seed": np.arange(case.keep) for group in kept}
    constants = {"P": case.teacher_overlaps}
    if case.bands:
        constants |= solutions.band_constants(case.model, case.first_overlaps(0))
    for group in ("sgd", "ode") if case.odes else ("sgd",):
        whole |= {f"{group}/{name}": values for name, values in constants.items()}
    for path, values in (whole | {"time": case.time, "step": np.array(case.steps)}).items():
        _create(node, path, np.shape(values), values.dtype)[...] = values


def write_folder(path: Path, study: Mapping[str, Any], cases: list[Case], source: Source) -> None:
    write(zarr.storage.LocalStore(path), study, cases, source)
    checksums.write(path)


def write(store: Store, study: Mapping[str, Any], cases: list[Case], source: Source) -> None:
    record = {"study": study, "numerics": NUMERICS, "versions": provenance.versions()}
    record["corrected"] = True
    index = {case.identity.name: description.parameters(case) for case in cases}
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


class NewerFormatError(ValueError):
    """A store that only a later version of sgdlimit can read."""


def check_format(attrs: Mapping[Any, Any], path: object) -> None:
    version = attrs.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by sgdlimit: it has no format_version")
    if version > FORMAT:
        raise NewerFormatError(
            f"{path} has format version {version}, and this sgdlimit reads up to {FORMAT}: "
            "upgrade sgdlimit to open it"
        )


class Opened:
    """A store on disk, from its own path or its study's folder."""

    def __init__(self, path: object) -> None:
        given = checks.path("path", path)
        self.path = (given if (given / "zarr.json").exists() else given / NAME).resolve()
        root = self.path / "zarr.json"
        if not root.exists():
            if self.path.is_dir():
                raise DamagedError(root)
            raise ValueError(f"{given} is neither a finished study's folder nor its {NAME}")
        try:
            metadata = json.loads(root.read_bytes())
            self.attrs: dict[str, Any] = dict(metadata["attributes"])
        except (ValueError, KeyError, TypeError):
            raise DamagedError(root) from None
        self.store = VerifiedStore(self.path, checksums.expectation(self.path, metadata))
        self.store.read("zarr.json")
        check_format(self.attrs, path)

    @property
    def settings(self) -> dict[str, Any]:
        """What it was made from, as settings.json holds it."""
        try:
            record = json.loads(self.attrs["provenance"])
            return {"numerics": record["numerics"], "study": record["study"]}
        except (ValueError, KeyError, TypeError):
            raise DamagedError(self.path / "zarr.json") from None

    @property
    def is_corrected(self) -> bool:
        """Whether it is free of the faults that `runs.corrections` describes."""
        return "corrected" in json.loads(self.attrs["provenance"])

    def group(self) -> zarr.Group:
        return zarr.open_group(self.store, mode="r", use_consolidated=False)

    def tree(self, wanted: Mapping[str, Any]) -> "xr.DataTree":
        """All of it, or only the cases with the `wanted` values. Arrays are read when used."""
        import xarray as xr

        store: Any = self.store
        if not wanted:
            return xr.open_datatree(store, engine="zarr")
        cases = {
            name: xr.open_datatree(store, engine="zarr", group=name, consolidated=False)
            for name in selection.names(self.attrs, wanted)
        }
        return subtree(self.attrs, cases)


def subtree(attrs: Mapping[Any, Any], nodes: dict[str, "xr.DataTree"]) -> "xr.DataTree":
    """A study with the root's `attrs`, and only these of its cases."""
    import xarray as xr

    index = json.loads(attrs["cases"])
    listed = {"cases": json.dumps({name: index[name] for name in nodes})}
    return xr.DataTree(xr.Dataset(attrs={**attrs, **listed}), children=nodes)
