"""YAML with every value left as its text, so that YAML's own guesses (010 is 8) play no part."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sgdlimit.problem.formulas import lines
from sgdlimit.problem.keys import spectrum

# The keys that lead to a value, in lower case.
Place = tuple[str, ...]

_MOST_CHARACTERS = 8_000_000
_MOST_VALUES = 300_000
_MOST_LEVELS = 100


class ConfigError(ValueError):
    """A fault in a config, in words for the person who wrote it."""


@dataclass
class _Extent:
    """How large a YAML node is once its aliases are written out."""

    anchor: str | None
    values: int = 1
    levels: int = 1


def _check_extent(text: str, path: Path) -> None:
    """Refuse too many values or levels, from the parser's events and before anything is built."""
    anchors: dict[str | None, _Extent] = {}
    enclosing = [_Extent(None)]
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
        if len(enclosing) + enclosing[-1].levels > _MOST_LEVELS:
            raise ConfigError(f"{where}: nested too deeply; the limit is {_MOST_LEVELS} levels")
        if values > _MOST_VALUES:
            raise ConfigError(
                f"{where}: with its aliases written out, the file has more than {_MOST_VALUES:,} "
                "values, which is the limit"
            )


def _text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1).replace("\xa0", " ")  # As pasted from a page.
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MOST_CHARACTERS:
        raise ConfigError(f"{path}: the file is past the limit of {_MOST_CHARACTERS:,} characters")
    return text


def _compose(text: str, path: Path) -> yaml.Node | None:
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
    """YAML reads [0,5, 2] as three numbers, and [1,000] as two."""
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
        could_be_one = re.fullmatch(r"-?\d+,\d+(e-?\d+)?", text)
        has_a_telling_zero = re.match(r"-?0,|.*,0\d", text)
        if could_be_one and (others_have_spaces or has_a_telling_zero):
            return text
    return None


def _has_joined_lines(equations: str, source: str) -> bool:
    """Return whether YAML has folded a line of the `source` into a comment or another equation."""
    source_lines = source.splitlines()
    joined = re.findall(r"#.*|=[^;#\n]*=", equations) if len(source_lines) > 1 else []
    return any(all(each.strip() not in line for line in source_lines) for each in joined)


class _Reader:
    """Turns one file's nodes into plain data, and notes where each key stands."""

    def __init__(self, path: Path) -> None:
        self._path, self._text = path, _text(path)
        self.root = _compose(self._text, path)
        self.places: dict[Place, str] = {}
        self.named_files: list[Path] = []

    def _line(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"

    def _fault(self, node: yaml.Node, keys: tuple[str, ...], message: str) -> ConfigError:
        return ConfigError(": ".join(filter(None, [self._line(node), ".".join(keys), message])))

    def value(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return self._scalar(node, keys)
        if isinstance(node, yaml.SequenceNode):
            if text := _ambiguous_comma(node):
                advice = "write decimals with a point, and put a space after each comma of a list"
                raise self._fault(node, keys, f"{text} could be one number or two: {advice}")
            return [self.value(item, (*keys, str(i))) for i, item in enumerate(node.value)]
        return dict(self._entries(node, keys).values())

    def _scalar(self, node: yaml.ScalarNode, keys: tuple[str, ...]) -> Any:
        text: str = node.value
        if node.tag.endswith(":null"):
            return None
        key = next((each for each in reversed(keys) if not each.isdigit()), "").lower()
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
        # These go to dask-jobqueue as they are, and it needs real numbers and booleans.
        passed_on = place(keys[:2]) == ("cluster", "options") and not node.style
        if passed_on and re.fullmatch(r"true|false|0|[1-9]\d{0,18}", text.lower()):
            return yaml.safe_load(text.lower())
        return text

    def _entries(self, node: yaml.Node, keys: tuple[str, ...]) -> dict[str, tuple[str, Any]]:
        """A block's keys and values, by the key in lower case. Its own outrank those of `<<`."""
        if not isinstance(node, yaml.MappingNode):
            raise self._fault(
                node, keys, "<< takes a block of 'key: value' lines, or a list of them"
            )
        merged: dict[str, tuple[str, Any]] = {}
        for key, value in node.value:
            if key.value == "<<":
                for block in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(block, keys) | merged
        own: dict[str, tuple[str, Any]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._fault(key, keys, "a key must be a word, not a list or a block")
            name = key.value
            if name.casefold() in own:
                raise self._fault(key, (*keys, name), "this key is repeated")
            if name != "<<":
                own[name.casefold()] = name, self.value(value, (*keys, name))
                self.places[place((*keys, name))] = self._line(key)
        return merged | own


def place(keys: tuple[str, ...]) -> Place:
    return tuple(key.casefold() for key in keys)


def read(path: Path) -> tuple[dict[str, Any], dict[Place, str]]:
    """The file's settings, and for each key where it stands, as file:line."""
    reader = _Reader(path)
    if not isinstance(root := reader.root, yaml.MappingNode):
        what = "is empty" if root is None else "has no 'key: value' lines"
        raise ConfigError(f"{path}: the file {what}; it needs a block 'studies:'")
    return reader.value(root, ()), reader.places


def named_files(path: Path) -> list[Path]:
    """The files of equations, activations and spectra that a valid config names."""
    reader = _Reader(path)
    if reader.root:
        reader.value(reader.root, ())
    return [file for file in reader.named_files if file.is_file()]
