"""How often a config's verdicts hold on streams that it was not tuned on.

python benchmarks/replicates.py FOLDER [REPLICATE ...] [--study NAME]

Each replicate of config.yaml, or of one of its studies, is run once, and its claims are kept in the
folder. The table is of all that the folder holds.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from tabulate import tabulate

import sgdlimit as sl
from sgdlimit.config import yamlfile

CONFIG = Path(__file__).parents[1] / "config.yaml"


def run(replicate: int, folder: Path, only: str | None) -> None:
    """Run each study of this replicate that the folder lacks, or `only` one, and save its
    claims."""
    config, _ = yamlfile.read(CONFIG)
    for name, settings in config["studies"].items():
        file = folder / f"{name}.{replicate}.json"
        if only in (None, name) and not file.exists():
            study = sl.sweep(**settings, replicate=replicate, progress=False)
            sl.refit(study).to_pandas().reset_index().to_json(file, orient="records")


def table(folder: Path) -> str:
    """Return a table of each claim's verdicts, and of how often its interval holds what is
    expected."""
    by_claim: dict[tuple[str, str], list[dict]] = {}
    for file in sorted(folder.glob("*.json")):
        for claim in json.loads(file.read_text()):
            by_claim.setdefault((file.name.split(".")[0], claim["claim"]), []).append(claim)
    rows = []
    for (study, name), claims in by_claim.items():
        verdicts = Counter(claim["verdict"] for claim in claims)
        covered = sum(claim["low"] <= claim["expected"] <= claim["high"] for claim in claims)
        is_a_value = not (claims[0]["bound"] or claims[0]["control"])
        rows.append(
            (study, name, dict(verdicts), f"{covered} of {len(claims)}" if is_a_value else "")
        )
    return tabulate(rows, headers=["study", "claim", "verdicts", "covers what is expected"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("replicates", type=int, nargs="*")
    parser.add_argument("--study")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for replicate in arguments.replicates:
        run(replicate, arguments.folder, arguments.study)
    print(table(arguments.folder))
