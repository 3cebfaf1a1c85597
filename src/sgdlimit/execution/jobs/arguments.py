"""A job's command line."""

import argparse
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Arguments:
    rule: str
    paths: list[Path]
    site: str
    part: str
    threads: int

    @property
    def folder(self) -> Path:
        """That of the first study."""
        return self.paths[0].parent


def parse(rules: Collection[str]) -> Arguments:
    parser = argparse.ArgumentParser()
    parser.add_argument("rule", choices=rules)
    parser.add_argument("paths", type=Path, nargs="+", help="files in the folders of its studies")
    parser.add_argument("--site", default="{}", help="the config's cache and cluster, as JSON")
    parser.add_argument("--part", default="1of1", help="which of a study's simulate jobs this is")
    parser.add_argument("--threads", type=int, default=1)
    return Arguments(**vars(parser.parse_args()))
