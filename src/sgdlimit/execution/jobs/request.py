"""What a job was asked to work on."""

import json

from sgdlimit import checks, machine
from sgdlimit.config import canonical
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.execution.jobs.job import Job


class Request:
    """For a job whose first input is a request, and whose output is in a study's folder of work."""

    def __init__(self, job: Job) -> None:
        site = json.loads(job.site)
        self.folder = job.output.parents[2]
        self.name = self.folder.name
        self.study = canonical.read(job.inputs[0])
        self.study.allow_own_code()  # The Snakefile has just written it from the config.
        self.cache = checks.path("cache", site.get("cache", "")).resolve()
        self.cluster = ClusterSettings.model_validate(site.get("cluster", {}))
        self.threads = min(job.threads, machine.cores()) if job.threads > 1 else 1
