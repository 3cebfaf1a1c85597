"""The `cluster` block of a config."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from sgdlimit.fields import Count, Positive, Settings, one_of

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
    workers_per_job: Count = 1
    """With a batch system, how many workers each of its jobs holds."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """With a batch system, arguments for dask-jobqueue, such as `queue` and `walltime`."""
    address: str | None = None
    """With `scheduler`, its address."""
    scheduler_file: str | None = None
    """With `scheduler`, the file that it wrote its address to."""
    dashboard_port: Count | None = None
    """Serve Dask's dashboard on this port of 127.0.0.1. It needs the package `bokeh`."""
    checkpoint_seconds: Positive = 120
    """How often a long batch saves its state."""

    @model_validator(mode="after")
    def _one_scheduler(self) -> Self:
        given = (self.address is not None) + (self.scheduler_file is not None)
        if given != (self.kind == "scheduler"):
            raise ValueError("'kind: scheduler' goes with one of address and scheduler_file")
        return self
