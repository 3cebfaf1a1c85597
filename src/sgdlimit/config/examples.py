"""The configs that a new folder can start from."""

import itertools
import re
from pathlib import Path

from tabulate import tabulate

from sgdlimit import checks
from sgdlimit.config.origin import CONFIG_NAME, SHIPPED
from sgdlimit.storage import files

_SHORT = Path(__file__).parents[1] / "templates" / CONFIG_NAME


def by_name() -> dict[str, Path]:
    examples = sorted((SHIPPED / "examples").glob("*.yaml"))
    return {"default": SHIPPED / CONFIG_NAME} | {file.stem: file for file in examples}


def _text(file: Path) -> str:
    """Without the line for editors, whose path holds only in a checkout."""
    return re.sub(r"^# yaml-language-server.*\n", "", file.read_text(encoding="utf-8"))


def table() -> str:
    """Each name, with the first sentence of its file."""
    rows = []
    for name, file in by_name().items():
        comments = itertools.takewhile(lambda line: line.startswith("#"), _text(file).splitlines())
        words = " ".join(line.lstrip("# ") for line in comments)
        rows.append((name, re.split(r"(?<=\.)(?<!et al\.) ", words)[0]))
    return tabulate(rows, tablefmt="plain")


def copy(name: str | None, folder: Path) -> None:
    """The config, and any file of an activation or of equations that it names. Nothing is written
    over."""
    source = _SHORT
    if name is not None:
        source = by_name()[checks.choice("example", name.removesuffix(".yaml"), by_name())]
    texts = {CONFIG_NAME: _text(source)}
    texts |= {
        file.name: _text(file)
        for file in source.parent.iterdir()
        if file.suffix in (".py", ".txt") and file.name in texts[CONFIG_NAME]
    }
    for each in texts:
        if (folder / each).exists():
            raise ValueError(f"{folder / each} exists already, and was left as it is")
    folder.mkdir(parents=True, exist_ok=True)
    for each, text in texts.items():
        files.write_text(folder / each, text)
