"""What a result records about its own making: its case or study, and the code that made it.

A *case* is one model, start and dimension. The record is JSON, in the result's attribute
`provenance`. It includes the version of the *numerics*, a number that is raised with every change
to a case's results, be it only to its ODEs. `sl.rebuild` and `sl.extend` read it to run SGD again.
"""

import functools
import hashlib
import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sgdlimit import __version__
from sgdlimit.problem import stored
from sgdlimit.problem.language.equations import graph_of
from sgdlimit.runs import description
from sgdlimit.runs.case import Case
from sgdlimit.runs.identity import NUMERICS

# The first version of the numerics whose diffusion is today's, by whether the model reads the time.
_MIN_DIFFUSION_NUMERICS = {False: 5, True: 10}


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of sgdlimit, its main libraries and Python, and the kind of processor."""
    packages = "numpy", "scipy", "llvmlite", "numba", "xarray", "zarr", "dask", "snakemake"
    machine = {"python": platform.python_version(), "machine": platform.machine()}
    return {"sgdlimit": __version__} | {name: version(name) for name in packages} | machine


def _hash_source() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for file in sorted([*package.rglob("[!.]*.py"), *package.glob("templates/*.html")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


# This tells copies of sgdlimit apart, which a version number may not. It is computed as the modules
# are loaded, since their files may change later.
SOURCE_HASH: str = _hash_source()


def case_attributes(case: Case) -> dict[str, Any]:
    """Return the attributes of a case's results: its parameters, and their provenance."""
    record = {"case": description.describe(case), "numerics": NUMERICS, "versions": versions()}
    return description.parameters(case) | {"provenance": json.dumps(record)}


def study_json(settings: Mapping[str, Any]) -> str:
    """Return the provenance of a store that is made from a study with these settings."""
    return json.dumps({"study": settings, "numerics": NUMERICS, "versions": versions()})


def read_case(attrs: Mapping[Any, Any]) -> tuple[Case, int]:
    """Return the case that made a result with these attributes, and the version of its numerics."""
    record = json.loads(attrs.get("provenance", "{}"))
    if "case" not in record:
        raise ValueError(
            "this is neither one case of a study nor a result of simulate; a study's cases are its "
            "children"
        )
    return description.from_description(record["case"]), record["numerics"]


def _change_of_step(case: Case, made_with: str) -> str:
    """Return how the case's step of SGD differs from that in the release `made_with`, or ""."""
    # The step of 0.2 left out the loss's slopes in Q, M and norm2, a student's squared length. Its
    # results are run again with that very step, unless the loss has a slope in norm2.
    is_legacy = case.model.reads_lines_as_v0_2 and stored.step_has_overlap_slopes(case.model)
    if is_legacy and graph_of(case.model).loss_has_slope_in("norm2"):
        return "it left out the loss's slope in norm2, which the default step now follows"
    had_one_sided_slopes = made_with.startswith(("0.1.", "0.2."))
    if had_one_sided_slopes and stored.starts_at_a_kink(case.model, case.first_overlaps(0)):
        return "it starts exactly at a kink, which now has the mean of its two slopes"
    return ""


def case_to_run(attrs: Mapping[Any, Any]) -> Case:
    """Return the case that made a result, and refuse it if this code would give other runs of it.

    But for the changes in `_change_of_step`, every version gives a seed the same run of SGD. That
    is not so of the *diffusion*, the one engine that only approximates SGD.
    """
    case, numerics = read_case(attrs)
    reads_time = bool(graph_of(case.model).time_inputs)
    oldest = 1 if case.backend.is_exact else _MIN_DIFFUSION_NUMERICS[reads_time]
    if numerics not in range(oldest, NUMERICS + 1):
        raise ValueError(
            f"this was made with version {numerics} of the numerics, and {NUMERICS} may give other "
            "numbers; install the sgdlimit that its provenance names"
        )
    if change := _change_of_step(case, json.loads(attrs["provenance"])["versions"]["sgdlimit"]):
        raise ValueError(
            f"the step has changed since this was made: {change}. Simulate afresh, or install the "
            "sgdlimit that its provenance names"
        )
    return case
