"""The `limits` block of a config, which catches a mistyped value before it costs anything."""

from sgdlimit import cost, planning
from sgdlimit.fields import Count, Positive, Settings
from sgdlimit.studies import Study

_RECORDS_A_CASE = 1000


class Limits(Settings):
    """A study that is estimated to pass one of these is refused. Raise them if you mean it."""

    cases: Count = 10_000
    """Cases in a study. A case counts once for each 1000 of its records."""
    cpu_hours: Positive = 10_000
    """CPU time of a study."""
    run_hours: Positive = 500
    """Time of one batch, which no number of cores can shorten."""
    memory_gb: Positive = 32
    """Memory of one worker."""
    disk_gb: Positive = 500
    """Disk space of a study, in the cache and the results together."""

    def check(self, study: Study) -> None:
        """List the study's cases, which checks them too, and refuse it if they cost too much."""
        if (size := study.size() * -(-study.records // _RECORDS_A_CASE)) > self.cases:
            raise ValueError(f"it counts as {size:,} cases, past limits.cases = {self.cases:,}")
        measures = {
            "cpu_hours": (sum, lambda case: planning.case_seconds(case) / 3600),
            "run_hours": (max, lambda case: cost.seconds(case, 1) / 3600),
            "memory_gb": (max, lambda case: (cost.batch_bytes(case) + cost.PROCESS_BYTES) / 1e9),
            "disk_gb": (sum, lambda case: planning.disk_bytes(case) / 1e9),
        }
        for key, (total, measure) in measures.items():
            if (needed := total(map(measure, study.cases))) > getattr(self, key):  # type: ignore[operator]
                worst = max(study.cases, key=measure)
                raise ValueError(
                    f"it needs about {needed:.3g} {key}, past limits.{key} = "
                    f"{getattr(self, key):g}. The costliest case is {worst}, with "
                    f"{worst.seeds:,} runs of {worst.steps[-1]:.3g} steps"
                )
