"""The whole config: reading its files, checking it, and wording its faults.

`load` is `read`, which merges the files, followed by `parse`, which checks the result. A config
holds *studies* by name, and each study lists *cases*, which are one model, start and dimension
each. Every case is made and its cost is estimated here, so that a mistyped value is caught before
it costs anything. A fault becomes one line of the form `file:line: key.key: cause`.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from sgdlimit import checks, studies
from sgdlimit.config import yamlfile
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.config.yamlfile import ConfigError, Place
from sgdlimit.costs import batches, durations, memory
from sgdlimit.costs.jobs import Jobs
from sgdlimit.problem.activations import evaluation
from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import ACTIVATION_KEYS
from sgdlimit.problem.keys.parsing import UnknownKeyError
from sgdlimit.runs import diagnostics
from sgdlimit.runs.case import Case
from sgdlimit.studies import Study
from sgdlimit.values.sweeps import SweptValues
from sgdlimit.values.types import Count, PathText, Positive, Settings, Whole

T = TypeVar("T")

NAME_PATTERN = r"\w[\w.+-]{0,99}"
_MAX_NAME_BYTES = 255  # Common file systems allow no longer name.
_MAX_STUDIES = 1000
# For `limits.cases`, a case counts once for each so many *records*, or times at which it is stored.
_RECORDS_PER_CASE = 1000
# A study's name is a Snakemake target, and a folder beside the report.
_RULES = "settings integrate simulate aggregate publish_tables plot publish_figures report all"
_RESERVED_NAMES = {*_RULES.split(), "report.html", "report.log", "report.jsonl"}
# Our wording for pydantic's own kinds of error.
_MESSAGES = {
    "missing": "this key is needed",
    "dict_type": "must be a block of 'key: value' lines",
    "string_type": "must be text",
    "too_short": "must not be empty",
    "too_long": f"may hold at most {_MAX_STUDIES:,}",
}


def _cpu_hours(case: Case) -> float:
    return durations.case_seconds(case) / 3600


def _run_hours(case: Case) -> float:
    return durations.run_seconds(case, 1) / 3600


def _memory_gb(case: Case) -> float:
    return (batches.batch_bytes(case) + memory.PROCESS_BYTES) / 1e9


def _disk_gb(case: Case) -> float:
    return memory.disk_bytes(case) / 1e9


def _check_limit(
    key: str,
    limit: float,
    combine: Callable[[Iterable[float]], float],
    cost: Callable[[Case], float],
    cases: Sequence[Case],
) -> None:
    """Refuse cases if the sum or the maximum of their costs, by `combine`, is past the limit."""
    needed = combine(cost(case) for case in cases)
    if needed > limit:
        worst = max(cases, key=cost)
        raise ValueError(
            f"it needs about {needed:.3g} {key}, past limits.{key} = {limit:g}. The costliest "
            f"case is {worst}, with {worst.seeds:,} runs of {worst.steps[-1]:.3g} steps"
        )


class Limits(Settings):
    """A study is refused if its estimated cost is above one of these limits, which you may
    raise."""

    cases: Count = 10_000
    """Cases in a study. A case counts once for each 1000 of its records."""
    cpu_hours: Positive = 10_000
    """CPU time of a study."""
    run_hours: Positive = 500
    """Time of one run, which no number of cores can shorten."""
    memory_gb: Positive = 32
    """Memory of one worker."""
    disk_gb: Positive = 500
    """Disk space of a study, in the cache and the results together."""

    def check(self, study: Study) -> None:
        """List the study's cases, which checks them too, and refuse it if they cost too much."""
        size = study.estimated_case_count() * math.ceil(study.record_count() / _RECORDS_PER_CASE)
        if size > self.cases:
            raise ValueError(f"it counts as {size:,} cases, past limits.cases = {self.cases:,}")
        if study.spare_seconds > 3600 * self.cpu_hours:
            raise ValueError(f"budget_minutes is past limits.cpu_hours = {self.cpu_hours:g}")
        cases = study.cases
        _check_limit("cpu_hours", self.cpu_hours, sum, _cpu_hours, cases)
        _check_limit("run_hours", self.run_hours, max, _run_hours, cases)
        _check_limit("memory_gb", self.memory_gb, max, _memory_gb, cases)
        _check_limit("disk_gb", self.disk_gb, sum, _disk_gb, cases)
        for case in cases:
            if reason := diagnostics.reason_not_to_run(case):
                raise ValueError(f"at {case}, {reason}")


def _check_study_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(
            "a study's name is a folder's: use up to 100 letters, digits and _ - + . "
            "and begin with a letter, a digit or _"
        )
    if name in _RESERVED_NAMES:
        raise ValueError("the workflow uses this name itself; choose another")
    return name


def _parse_study(settings: Any) -> studies.Study:
    """Return the study with these settings. Refuse it if its list of equations, which is a sweep,
    could have been meant as the lines of one model."""
    study = studies.parse(settings)
    texts = study.stored_settings()["equations"]
    if isinstance(texts, SweptValues) and len(texts) > 1 and all(texts):
        names = [name for typed in texts for name in lines.read(typed)]
        if len(set(names)) == len(names) == len(texts):  # Each text defines one name of its own.
            raise ValueError(
                "this list of equations could be one model's lines, or a sweep over models of one "
                "line each; write them as one text, as after 'equations: |', or sweep them with "
                "'cases: [{equations: …}, {equations: …}]'"
            )
    return study


class Config(Settings):
    """The top of a config file."""

    studies: Annotated[
        dict[
            Annotated[str, AfterValidator(_check_study_name)],
            Annotated[studies.Study, PlainValidator(_parse_study), WithJsonSchema({})],
        ],
        Field(min_length=1, max_length=_MAX_STUDIES),
    ]
    """The studies by name. The results of each go to `results/<name>/`."""
    replicate: Whole = 0
    """The default for each study's `replicate`."""
    cache: PathText = "cache"
    """The folder for finished runs. Several configs may share one."""
    cluster: ClusterSettings = {}  # type: ignore[assignment]  # noqa: RUF012
    """Where the work runs."""
    limits: Limits = {}  # type: ignore[assignment]  # noqa: RUF012
    """What a study may cost."""

    @model_validator(mode="after")
    def _pass_the_replicate_on(self) -> Self:
        for name, study in self.studies.items():
            self.studies[name] = study.with_replicate(self.replicate)
        return self


def _locate(keys: tuple[str, ...], message: str, places: Mapping[Place, str]) -> str:
    """Return `file:line: keys: message`. The line is that of the innermost key that a file has."""
    enclosing = (yamlfile.place(keys[:count]) for count in range(len(keys), 0, -1))
    where = next((places[place] for place in enclosing if place in places), "")
    return ": ".join(filter(None, [where, ".".join(keys), message]))


def explained(validate: Callable[[], T], places: Mapping[Place, str]) -> T:
    """Return what `validate` returns. If pydantic finds faults, raise a `ConfigError` with one line
    for each, which names its key and, from `places`, its file and line."""
    try:
        return validate()
    except ValidationError as error:
        messages = []
        for fault in error.errors():
            # Pydantic adds "[key]" where the fault is in a dict's key, such as a study's name.
            keys = tuple(str(part) for part in fault["loc"] if part != "[key]")
            cause = fault.get("ctx", {}).get("error")
            if isinstance(cause, UnknownKeyError):
                keys += (cause.key,)
            message = cause or _MESSAGES.get(fault["type"], fault["msg"])
            messages.append(_locate(keys, str(message), places))
        raise ConfigError("\n".join(messages)) from None


def parse(data: Mapping[str, Any], places: Mapping[Place, str] | None = None) -> Config:
    """Return the checked config. `places` has each key's file and line, for the messages.

    Unlike reading a stored study, this runs the code of any activation that the user wrote in
    Python.
    """
    places = places or {}
    config = explained(lambda: Config.model_validate(data), places)
    names_by_folder: dict[str, str] = {}
    for name, study in config.studies.items():
        study.allow_own_code()
        for key in ACTIVATION_KEYS:
            try:
                for activation in study.values_of(key):
                    if isinstance(activation, dict):  # The source of a user's functions.
                        evaluation.compile_user_code(activation["source"])
            except ValueError as error:
                raise ConfigError(_locate(("studies", name, key), str(error), places)) from None
        try:
            if (same_folder := names_by_folder.setdefault(name.casefold(), name)) != name:
                raise ValueError(f"on some file systems this is the same folder as {same_folder}")
            if study.device == "cuda" and (config.cluster.workers_per_job or 1) > 1:
                raise ValueError(
                    "device 'cuda' needs cluster.workers_per_job = 1, with a GPU for each job"
                )
            config.limits.check(study)
            # Splitting the study refuses one that needs too many jobs.
            Jobs(study.cases, config.cluster.max_job_hours, study.spare_seconds)
        except ValueError as error:
            raise ConfigError(_locate(("studies", name), str(error), places)) from None
    return config


def merge(base: Any, changes: Any) -> Any:
    """Return `base` with the keys of `changes` set in it, at any depth and in any letter case.
    Sections are merged key by key, while a list or any other value is replaced whole."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    merged = dict(base)
    base_keys = [key for key in base if isinstance(key, str)]
    for typed_key, value in changes.items():
        key = checks.known_spelling(typed_key, base_keys) or typed_key
        merged[key] = merge(base.get(key), value)
    return merged


def read(
    files: Iterable[Path], overrides: Mapping[str, Any] | None = None
) -> tuple[dict[str, Any], dict[Place, str]]:
    """Return the files' settings, unchecked, and each key's file and line. Each later file, and
    then `overrides`, changes single keys of those before."""
    data: dict[str, Any] = {}
    places: dict[Place, str] = {}
    for file in files:
        settings, file_places = yamlfile.read(file)
        data = merge(data, settings)
        places |= file_places
    return merge(data, overrides or {}), places


def load(files: Iterable[Path], overrides: Mapping[str, Any] | None = None) -> Config:
    return parse(*read(files, overrides))
