"""The example configs that come with the package, which `sgdlimit init` lists and copies."""

import itertools
import re
from pathlib import Path

from tabulate import tabulate

from sgdlimit import checks
from sgdlimit.config.origin import CONFIG_NAME, SHIPPED
from sgdlimit.storage import files

# The short config that a new folder gets if no example is named.
_TEMPLATE = Path(__file__).parents[1] / "templates" / CONFIG_NAME


def by_name() -> dict[str, Path]:
    """Return each example's file by its name. The shipped config.yaml is named "default"."""
    examples = sorted((SHIPPED / "examples").glob("*.yaml"))
    return {"default": SHIPPED / CONFIG_NAME} | {file.stem: file for file in examples}


def _read_example(file: Path) -> str:
    """Return a file's text without the line that names the schema for editors, whose path holds
    only in a checkout."""
    return re.sub(r"^# yaml-language-server.*\n", "", file.read_text(encoding="utf-8"))


def table() -> str:
    """Return a table of the examples' names, with the first sentence of each one's comment."""
    rows = []
    for name, file in by_name().items():
        comments = itertools.takewhile(
            lambda line: line.startswith("#"), _read_example(file).splitlines()
        )
        words = " ".join(line.lstrip("# ") for line in comments)
        sentences = re.split(r"(?<=\.)(?<!et al\.) ", words)
        rows.append((name, sentences[0]))
    return tabulate(rows, tablefmt="plain")


def copy(name: str | None, folder: Path) -> None:
    """Write an example, or with no name the template, into the folder as config.yaml. Any file of
    an activation or of equations that it names is copied too. Nothing is written over."""
    source = _TEMPLATE
    if name is not None:
        source = by_name()[checks.choice("example", name.removesuffix(".yaml"), by_name())]
    texts = {CONFIG_NAME: _read_example(source)}
    texts |= {
        file.name: _read_example(file)
        for file in source.parent.iterdir()
        if file.suffix in (".py", ".txt") and file.name in texts[CONFIG_NAME]
    }
    for file_name in texts:
        if (folder / file_name).exists():
            raise ValueError(f"{folder / file_name} exists already, and was left as it is")
    folder.mkdir(parents=True, exist_ok=True)
    for file_name, text in texts.items():
        files.write_text(folder / file_name, text)
