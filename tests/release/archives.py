"""Making an archive of a released version's results."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml


def record(archive, studies, runs, paths, is_left_out):
    """Run the studies in a new folder, write the `runs` there as runs.json, and pack its `paths`.

    `is_left_out` takes the path of each file or folder under those.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "config.yaml").write_text(yaml.safe_dump({"studies": studies}, width=200))
        command = [Path(sys.executable).with_name("sgdlimit"), "run", "--cores", "1"]
        subprocess.run(command, cwd=folder, check=True)
        (folder / "runs.json").write_text(json.dumps({x: runs[x].to_dict() for x in runs}))
        with tarfile.open(archive, "w:gz") as packed:
            for path in paths:
                packed.add(
                    folder / path, path, filter=lambda x: None if is_left_out(Path(x.name)) else x
                )
