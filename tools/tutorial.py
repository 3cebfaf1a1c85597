"""Follows docs/tutorial.md in an empty folder, and writes in the outputs and figures that it gets.

python tools/tutorial.py FOLDER

It uses the sgdlimit beside this Python. The tests call `follow`, and compare.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "tutorial.md"
FIGURES = {
    "first": "results/first/figures/risk.png",
    "rate": "results/rate/figures/error_vs_d.png",
    "own": "risk.png",
    "leaky": "results/leaky/figures/error_vs_d.png",
}
_BLOCK = re.compile(r"^```(console|pycon|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Prints what Python's prompt shows for each of the lines on its input.
_PROMPT = """
import contextlib, io, json, sys
names, shown = {}, []
for line in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(line, "<prompt>", "single"), names)
    shown.append(output.getvalue())
print(json.dumps(shown))
"""


def _output(command: list[str], folder: Path, typed: str = "") -> str:
    program, *arguments = command
    return subprocess.run(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=folder,
        input=typed,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        env=os.environ | {"MPLBACKEND": "agg"},
        check=True,
    ).stdout


class _Reader:
    def __init__(self, folder: Path, page: str) -> None:
        self._folder = folder
        self._lines = re.findall(r"^>>> (.*)", page, re.MULTILINE)
        self._shown: list[str] = []

    def _command(self, line: str) -> str:
        words = shlex.split(line)
        if words[0] == "cd":
            self._folder /= words[1]
            return ""
        return _output(words, self._folder)

    def _python(self) -> str:
        if not self._shown:
            typed = json.dumps(self._lines)
            self._shown = json.loads(_output(["python", "-c", _PROMPT], self._folder, typed))
        return self._shown.pop(0)

    def with_outputs(self, block: re.Match[str]) -> str:
        language, text = block.groups()
        if language == "yaml":
            (self._folder / "leaky.yaml").write_text(text)
            return block[0]
        shown = ""
        for prompt, line in re.findall(r"^(\$|>>>) (.*)", text, re.MULTILINE):
            shown += f"{prompt} {line}\n{self._command(line) if prompt == '$' else self._python()}"
        return f"```{language}\n{shown}```"


def follow(folder: Path) -> str:
    """The page, with the outputs of this machine."""
    page = PAGE.read_text(encoding="utf-8")
    return _BLOCK.sub(_Reader(folder, page).with_outputs, page)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    PAGE.write_text(follow(folder), encoding="utf-8")
    for name, file in FIGURES.items():
        image = Image.open(folder / "mine" / file).convert("RGB")
        image.quantize(128).save(DOCS / f"figures/tutorial-{name}.png", optimize=True)
