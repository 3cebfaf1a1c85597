"""Which of the workflow's rules have work to do. Snakemake has no say in that.

Each rule that does work leaves a mark. Where its results are stale the rule is forced, and where
they are current it is kept out of the graph of jobs.
"""

import functools
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sgdlimit.config import origin
from sgdlimit.config.origin import Origin
from sgdlimit.execution import currency
from sgdlimit.execution.snakemake_internals import Invocation
from sgdlimit.figures import report
from sgdlimit.studies import Study


class Marks:
    def __init__(
        self,
        invocation: Invocation,
        studies: Mapping[str, Study],
        files: Sequence[Path],
        overrides: Mapping[str, Any],
    ) -> None:
        self._invocation, self._studies = invocation, studies
        self._files, self._overrides = files, overrides
        self._results = invocation.results
        self._is_current = functools.cache(self._is_current_now)
        self._store_is_current = functools.cache(self._store_is_current_now)

    def settings(self, name: str) -> str:
        """What the study's settings.json is to hold."""
        return json.dumps(currency.settings_of(self._studies[name]))

    def origin(self, name: str) -> str:
        """What its note of the config's place is to hold."""
        return Origin.of(name, self._files, self._overrides).text(self._results / name)

    def _store_is_current_now(self, name: str) -> bool:
        try:
            return currency.store_is_current(self._results / name, self._studies[name])
        except (ValueError, OSError) as error:
            sys.exit(f"sgdlimit: {error}")

    def _is_current_now(self, mark: str, name: str) -> bool:
        """Whether the rule that leaves this mark has nothing to do for the study."""
        folder = self._results / name
        if not self._invocation.is_main_process or self._invocation.forces_jobs:
            return False
        if not (folder / mark).exists():
            return False
        if mark == ".requested":
            return self._is_requested(name)
        if mark == ".reported":
            return self._is_reported()
        recorded = folder / "figures" if mark == ".plotted" else folder
        study = self._studies[name]
        return currency.files_are_current(recorded, study) and self._store_is_current(name)

    def _is_requested(self, name: str) -> bool:
        files = {currency.SETTINGS: self.settings(name), origin.NAME: self.origin(name)}
        try:
            return all(
                (self._results / name / file).read_bytes() == f"{text}\n".encode()
                for file, text in files.items()
            )
        except OSError:
            return False

    def _is_reported(self) -> bool:
        if not all(self._store_is_current(name) for name in self._studies):
            return False
        settings = {name: currency.settings_of(study) for name, study in self._studies.items()}
        return report.is_current(self._results / "report.html", settings)

    def gate(self, mark: str, name: str) -> list[str]:
        """An input for the rule that leaves the mark. If its results are current, that is a file
        that never exists: Snakemake then drops the job, and takes the mark as it lies."""
        if self._is_current(mark, name):
            return [f"results/{name}/{mark}-is-current"]
        self._invocation.force(self._results / name / mark)
        return []

    def as_input(self, mark: str, name: str) -> Any:
        """The mark as an input. Where it is current, its time must not count."""
        from snakemake.io import ancient

        path = f"results/{name}/{mark}"
        return ancient(path) if self._is_current(mark, name) else path

    def simulated(self, name: str, jobs: int) -> list[str]:
        """The marks of the `simulate` jobs that the study's store waits for: none if it is current.

        They are forced, since a stopped run of another config may have left marks of these names.
        """
        if not self._invocation.is_main_process or self._store_is_current(name):
            return []
        marks = [f".simulated-{index + 1}of{jobs}" for index in range(jobs)]
        for mark in ".integrated", *marks:
            self._invocation.force(self._results / name / mark)
        return [f"results/{name}/{mark}" for mark in marks]
