"""What a job was asked to work on."""

import json

from sgdlimit import checks, machine
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.execution import currency
from sgdlimit.execution.jobs.arguments import Arguments


class Request:
    def __init__(self, arguments: Arguments) -> None:
        site = json.loads(arguments.site)
        self.folder = arguments.folder
        self.name = self.folder.name
        self.study = currency.asked(self.folder)
        self.study.allow_own_code()  # The rule `settings` has just written it from the config.
        self.cache = checks.path("cache", site.get("cache", "")).resolve()
        self.cluster = ClusterSettings.model_validate(site.get("cluster", {}))
        self.threads = min(arguments.threads, machine.cores())
