"""The `cluster` section of a config, which says where the runs are made.

Each `simulate` job of the workflow gives its batches of runs to Dask workers. `execution/cluster/`
starts or finds those workers, by these settings. The keys' docstrings are the config reference.
"""

import math
from typing import Annotated, Any, Self

from pydantic import field_validator, model_validator

from sgdlimit.problem.keys.parsing import integer_parser
from sgdlimit.values.types import Count, PathText, Positive, Settings, Whole, one_of, parsed_by

# The class in dask-jobqueue for each batch system.
QUEUES = {"slurm": "SLURMCluster", "pbs": "PBSCluster", "sge": "SGECluster", "lsf": "LSFCluster"}


class ClusterSettings(Settings):
    """Where the work runs. Nothing here changes a result."""

    kind: Annotated[str, *one_of("kind of cluster", ["local", *QUEUES, "scheduler"])] = "local"
    """`local`: each job starts workers on its own cores. `slurm`, `pbs`, `sge` or `lsf`: each
    job submits workers with dask-jobqueue. `scheduler`: jobs use a Dask scheduler that you run."""
    job_cpu_hours: Positive = 16
    """With `local`, a study is split into `simulate` jobs of at most about this cost."""
    workers: Count = 4
    """With a batch system, how many one-thread workers to keep running."""
    workers_per_job: Count | None = None
    """With a batch system, how many workers each of its jobs holds. By default the `cores` in
    Dask's own config, or 1."""
    retries: Whole = 3
    """With a batch system, how many jobs in a row are replaced after they got no work done."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """With a batch system, arguments for dask-jobqueue, such as `queue` and `walltime`."""
    address: str | None = None
    """With `scheduler`, its address."""
    scheduler_file: PathText | None = None
    """With `scheduler`, the file that it wrote its address to."""
    dashboard_port: Annotated[int, *parsed_by(integer_parser(minimum=1, maximum=65535))] | None = (
        None
    )
    """Serve Dask's dashboard on this port of 127.0.0.1. It needs the package `bokeh`."""
    checkpoint_seconds: Positive = 120
    """The longest time between two saves of a batch's state."""

    @field_validator("options")
    @classmethod
    def _as_keywords(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options as Python's keywords. Dask's own config spells them with hyphens."""
        return {key.lower().replace("-", "_"): value for key, value in options.items()}

    @property
    def max_job_hours(self) -> float:
        """The most CPU hours in one `simulate` job, with no limit if its workers run elsewhere."""
        return self.job_cpu_hours if self.kind == "local" else math.inf

    @model_validator(mode="after")
    def _check_scheduler_keys(self) -> Self:
        given = [value for value in (self.address, self.scheduler_file) if value is not None]
        if len(given) != (1 if self.kind == "scheduler" else 0):
            raise ValueError("'kind: scheduler' goes with one of address and scheduler_file")
        return self
