"""What a result records about itself: enough to select it by value, and to make it again."""

import functools
import hashlib
import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sgdlimit import __version__, starts
from sgdlimit.case import NUMERICS, Case
from sgdlimit.model import Model, describe


@functools.cache
def versions() -> dict[str, str]:
    packages = "numpy", "scipy", "numba", "xarray", "zarr", "dask", "snakemake"
    machine = {"python": platform.python_version(), "machine": platform.machine()}
    return {"sgdlimit": __version__} | {name: version(name) for name in packages} | machine


@functools.cache
def code() -> str:
    """Names the source of this copy of sgdlimit, which a version number may not."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted([*package.rglob("*.py"), *package.glob("templates/*.html")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


def model_parameters(model: Model) -> dict[str, Any]:
    values = {key: getattr(model, key) for key in describe(model)}
    plain = {key: x if isinstance(x, int | float) else str(x) for key, x in values.items()}
    return plain | {"gamma_eff": model.gamma_eff}


def parameters(case: Case) -> dict[str, Any]:
    """The plain values by which a case is listed and selected."""
    start = case.start.name if isinstance(case.start, starts.Start) else "given"
    rest = {"dt": case.dt, "start": start, "engine": case.engine, "device": case.device}
    rest["outside_theorem"] = case.outside_theorem
    return {"d": case.d} | model_parameters(case.model) | rest | case.labels


def attributes(case: Case) -> dict[str, Any]:
    record = {"case": case.describe(), "numerics": NUMERICS, "versions": versions()}
    return parameters(case) | {"provenance": json.dumps(record)}


def read(attrs: Mapping[Any, Any]) -> tuple[Case, int]:
    """The case that made a result, and the version of the numerics that ran it."""
    record = json.loads(attrs.get("provenance", "{}"))
    if "case" not in record:
        raise ValueError(
            "this is neither one case of a study nor a result of simulate; a study's cases are its "
            "children"
        )
    return Case.from_description(record["case"]), record["numerics"]
