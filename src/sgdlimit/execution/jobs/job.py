"""A job's command line."""

import argparse
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sgdlimit.execution.events import Sender


@dataclass(frozen=True)
class Job:
    rule: str
    inputs: list[Path]
    output: Path
    events: Sender
    site: str = "{}"
    part: str = "1of1"
    threads: int = 1


def parse(rules: Collection[str]) -> Job:
    parser = argparse.ArgumentParser()
    parser.add_argument("rule", choices=rules)
    parser.add_argument("inputs", type=Path, nargs="*")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--events", type=Path, required=True, help="the file to write them to")
    parser.add_argument("--site", default="{}", help="the config's cache and cluster, as JSON")
    parser.add_argument("--part", default="1of1", help="which of a study's simulate jobs this is")
    parser.add_argument("--threads", type=int, default=1)
    given = vars(parser.parse_args())
    given["events"] = Sender(given["rule"], given["events"])
    return Job(**given)
