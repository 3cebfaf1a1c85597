"""YAML with every value left as its text, so that YAML's own guesses (010 is 8) play no part."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

Place = tuple[str, ...]


class ConfigError(ValueError):
    """A fault in a config, in words for the person who wrote it."""


def _check_commas(node: yaml.SequenceNode, where: str) -> None:
    """YAML reads [0,5, 2] as three numbers, and [1,000] as two."""
    pairs = [
        (a, b, b.start_mark.index == a.end_mark.index + 1)
        for a, b in itertools.pairwise(node.value)
        if isinstance(a, yaml.ScalarNode) and isinstance(b, yaml.ScalarNode)
    ]
    spaced = not all(tight for *_, tight in pairs)
    for a, b, tight in pairs:
        text = f"{a.value},{b.value}"
        if (
            tight
            and re.fullmatch(r"-?\d+,\d+(e-?\d+)?", text)
            and (spaced or re.match(r"-?0,|.*,0\d", text))
        ):
            raise ConfigError(
                f"{where}: {text} could be one number or two: write decimals with a point, "
                "and put a space after each comma of a list"
            )


def read(path: Path) -> tuple[dict[str, Any], dict[Place, str]]:
    """The file's settings, and for each key where it stands, as file:line."""
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\xa0", " ")  # As pasted from a page.
        root = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        problem = f"{error.problem} {error.context or ''}".strip()
        problem = "a tab, where YAML allows only spaces" if "'\\t'" in problem else problem
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}:{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(root, yaml.MappingNode):
        what = "is empty" if root is None else "has no 'key: value' lines"
        raise ConfigError(f"{path}: the file {what}; it needs a block 'studies:'")
    places: dict[Place, str] = {}

    def convert(node: yaml.Node, place: Place) -> Any:
        where = f"{path}:{node.start_mark.line + 1}: {'.'.join(place)}"
        if len(place) > 20:
            raise ConfigError(f"{where}: nested too deeply")
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return None
            if place[-1].endswith("activation") and node.value.endswith(".py"):
                return str(path.parent / Path(node.value).expanduser())
            # These go to dask-jobqueue as they are, and it needs real numbers and booleans.
            passed_on = place[:2] == ("cluster", "options") and not node.style
            if passed_on and re.fullmatch(r"true|false|0|[1-9]\d*", node.value, re.IGNORECASE):
                return yaml.safe_load(node.value)
            return node.value
        if isinstance(node, yaml.SequenceNode):
            _check_commas(node, where)
            return [convert(item, (*place, str(i))) for i, item in enumerate(node.value)]
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            name, line = str(key.value), f"{path}:{key.start_mark.line + 1}"
            if name in own:
                raise ConfigError(f"{line}: {'.'.join((*place, name))}: this key is repeated")
            if name == "<<" and isinstance(value, yaml.MappingNode):
                merged = convert(value, place) | merged
            else:
                own[name] = convert(value, (*place, name))
                places[(*place, name)] = line
        return merged | own

    return convert(root, ()), places
