"""Reading a config's YAML with values left as text, but for null and dask-jobqueue's options.

YAML's own guesses, such as that 010 is 8 or that `no` is false, then play no part, and each key's
parser decides what its text means. The reader also notes the line of each key, for messages, and
makes paths relative to the config. It refuses text that YAML would read otherwise than its author
meant, and a file whose aliases would expand without bound.
"""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import spectrum

# Where a value is in a config: the nested keys that lead to it, in lower case.
Place = tuple[str, ...]

# Round limits, far outside any real config.
_MAX_CHARACTERS = 8_000_000
_MAX_VALUES = 300_000
_MAX_LEVELS = 100


class ConfigError(ValueError):
    """A fault in a config, in words for the person who wrote it."""


@dataclass
class _Extent:
    """How large a YAML node is once its aliases are written out."""

    anchor: str | None  # The &name by which an alias *name can repeat the node.
    values: int = 1  # It counts itself, and every node inside it.
    levels: int = 1  # Its depth of nesting.


def _check_extent(text: str, path: Path) -> None:
    """Refuse too many values or levels, from the parser's events and before anything is built."""
    anchors: dict[str | None, _Extent] = {}
    enclosing = [_Extent(None)]  # The lists and sections that are open, outermost first.
    values = 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        where = f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}"
        ended = None
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(_Extent(event.anchor))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = enclosing.pop()
        elif isinstance(event, yaml.ScalarEvent):
            ended = _Extent(event.anchor)
            values += 1
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise ConfigError(f"{where}: *{event.anchor} must come after the end of its anchor")
            ended = anchors[event.anchor]
            values += ended.values
        if ended is not None:
            anchors[ended.anchor] = ended
            enclosing[-1].values += ended.values
            enclosing[-1].levels = max(enclosing[-1].levels, ended.levels + 1)
        if len(enclosing) + enclosing[-1].levels > _MAX_LEVELS:
            raise ConfigError(f"{where}: nested too deeply; the limit is {_MAX_LEVELS} levels")
        if values > _MAX_VALUES:
            raise ConfigError(
                f"{where}: with its aliases written out, the file has more than {_MAX_VALUES:,} "
                "values, which is the limit"
            )


def _read_text(path: Path) -> str:
    """Return a file's text, with spaces for the no-break ones that pasting from a page leaves."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1).replace("\xa0", " ")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_CHARACTERS:
        raise ConfigError(f"{path}: the file is past the limit of {_MAX_CHARACTERS:,} characters")
    return text


def _compose(text: str, path: Path) -> yaml.Node | None:
    """Return the root of the text's tree of YAML nodes, or None if it is empty."""
    try:
        _check_extent(text, path)
        root: yaml.Node | None = yaml.compose(text, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        problem = f"{error.problem} {error.context or ''}".strip()
        mark = error.problem_mark
        if mark and text[mark.index : mark.index + 1] == "\t":
            problem = "a tab, where YAML allows only spaces"
        elif mark and text.startswith("```", mark.index):
            problem = "``` is Markdown's fence, and no part of a config; delete this line"
        raise ConfigError(f"{path}:{mark.line + 1 if mark else 1}: {problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: {str(error).splitlines()[0]}") from None
    return root


def _ambiguous_comma(node: yaml.SequenceNode) -> str | None:
    """Return two items of a list that could have been meant as one number, or None.

    YAML reads [0,5, 2] as three numbers, and [1,000] as two. A comma with no space after it is
    suspect if the list's other commas have one, or if a 0 beside it suggests decimals or thousands.
    """
    pairs = [
        (first, second)
        for first, second in itertools.pairwise(node.value)
        if isinstance(first, yaml.ScalarNode) and isinstance(second, yaml.ScalarNode)
    ]
    with_no_space = [
        f"{first.value},{second.value}"
        for first, second in pairs
        if second.start_mark.index == first.end_mark.index + 1
    ]
    others_have_spaces = len(with_no_space) < len(pairs)
    for text in with_no_space:
        could_be_one_number = re.fullmatch(r"-?\d+,\d+(e-?\d+)?", text)
        has_a_telling_zero = re.match(r"-?0,|.*,0\d", text)
        if could_be_one_number and (others_have_spaces or has_a_telling_zero):
            return text
    return None


def _has_joined_lines(equations: str, source: str) -> bool:
    """Return whether YAML has folded a line of the `source` into a comment or another equation."""
    source_lines = source.splitlines()
    # A comment, or the text between two = signs, was joined if no one line of the source has it.
    suspects = re.findall(r"#.*|=[^;#\n]*=", equations) if len(source_lines) > 1 else []
    return any(all(part.strip() not in line for line in source_lines) for part in suspects)


class _Reader:
    """Turns one file's nodes into lists, dicts and text. As it goes, it notes each key's line in
    `places`, and each file that a value names in `named_files`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = _read_text(path)
        self.root = _compose(self._text, path)
        self.places: dict[Place, str] = {}
        self.named_files: list[Path] = []

    def _file_and_line(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"

    def _fault(self, node: yaml.Node, keys: tuple[str, ...], message: str) -> ConfigError:
        return ConfigError(
            ": ".join(filter(None, [self._file_and_line(node), ".".join(keys), message]))
        )

    def value(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        """Return the data of the node that these keys lead to. An index in a list is a key too."""
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, keys)
        if isinstance(node, yaml.SequenceNode):
            if text := _ambiguous_comma(node):
                advice = "write decimals with a point, and put a space after each comma of a list"
                raise self._fault(node, keys, f"{text} could be one number or two: {advice}")
            return [self.value(item, (*keys, str(i))) for i, item in enumerate(node.value)]
        return dict(self._entries(node, keys).values())

    def _scalar(self, node: yaml.ScalarNode, keys: tuple[str, ...]) -> Any:
        """Return a scalar's text, or None for null. A path is joined to the config's folder."""
        text: str = node.value
        if node.tag.endswith(":null"):
            return None
        # This is the innermost key that is not an index in a list.
        key = next((name for name in reversed(keys) if not name.isdigit()), "").lower()
        is_file = key.endswith("activation") and text.lower().endswith(".py")
        if key in ("spectrum", "eigenvalues"):
            is_file = spectrum.is_file_name(text)
        if key == "equations":
            is_file = lines.is_a_file(text)
            if _has_joined_lines(text, self._text[node.start_mark.index : node.end_mark.index]):
                raise self._fault(
                    node,
                    keys,
                    "YAML joins these lines into one, in which a comment would hide all that "
                    "follows it; write 'equations: |' to keep the lines apart, or end each with ; "
                    "and leave out the comments",
                )
        if is_file and not text.startswith("~"):
            self.named_files.append(self._path.parent / text)
            return str(self._path.parent / text)
        # No parser reads dask-jobqueue's options, so their counts and booleans are converted here.
        # A value in quotes, which has a `style`, stays text, and so does one such as 010 or 0.5.
        is_queue_option = place(keys[:2]) == ("cluster", "options") and not node.style
        if is_queue_option and re.fullmatch(r"true|false|0|[1-9]\d{0,18}", text.lower()):
            return yaml.safe_load(text.lower())
        return text

    def _entries(self, node: yaml.Node, keys: tuple[str, ...]) -> dict[str, tuple[str, Any]]:
        """Return a section's (key, value) pairs, by the key in lower case. Its own keys outrank
        those that YAML's `<<` merges into it."""
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(
                node, keys, "<< takes a block of 'key: value' lines, or a list of them"
            )
        merged: dict[str, tuple[str, Any]] = {}
        for key, value in node.value:
            if key.value == "<<":
                for section in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(section, keys) | merged
        direct: dict[str, tuple[str, Any]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._fault(key, keys, "a key must be a word, not a list or a block")
            name = key.value
            if name.casefold() in direct:
                raise self._fault(key, (*keys, name), "this key is repeated")
            if name != "<<":
                direct[name.casefold()] = name, self.value(value, (*keys, name))
                self.places[place((*keys, name))] = self._file_and_line(key)
        return merged | direct


def place(keys: tuple[str, ...]) -> Place:
    return tuple(key.casefold() for key in keys)


def read(path: Path) -> tuple[dict[str, Any], dict[Place, str]]:
    """Return a file's settings, and where each key stands, as file:line."""
    reader = _Reader(path)
    if not isinstance(root := reader.root, yaml.MappingNode):
        what = "is empty" if root is None else "has no 'key: value' lines"
        raise ConfigError(f"{path}: the file {what}; it needs a block 'studies:'")
    return reader.value(root, ()), reader.places


def named_files(path: Path) -> list[Path]:
    """Return a config's existing files of equations, activations and spectra, but none under ~."""
    reader = _Reader(path)
    if reader.root:
        reader.value(reader.root, ())
    return [file for file in reader.named_files if file.is_file()]
