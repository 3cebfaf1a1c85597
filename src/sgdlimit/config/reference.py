"""The config's JSON schema, for editors, and the manual's reference of its keys.

Both are made from the pydantic classes that check a config, and from their docstrings. ``python -m
sgdlimit.config.reference``, run at the top of a checkout, writes them there.
"""

import ast
import functools
import inspect
import itertools
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sgdlimit import studies
from sgdlimit.config.cluster import ClusterSettings
from sgdlimit.config.schema import NAME_PATTERN, Config, Limits
from sgdlimit.problem.model import Model
from sgdlimit.studies.grid import Grid
from sgdlimit.values.types import Settings

_KEYS_OF_A_MODEL = {*inspect.signature(Model).parameters, "start"}


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    """Return the docstring under each key that a class's source declares, by the key's name."""
    module = ast.parse(inspect.getsource(sys.modules[section.__module__]))
    docstrings = {}
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == section.__name__:
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[name] = inspect.cleandoc(text)
    return docstrings


@functools.cache
def _describe_keys() -> None:
    """Give each key that has no description the docstring of its latest declaration with one."""
    kinds = map(studies.find, studies.KINDS)
    sections: list[type[Settings]] = [ClusterSettings, Limits, studies.Study, Grid, *kinds, Config]
    for section in sections:
        bases = [base for base in section.__mro__ if issubclass(base, Settings)]
        for name, field in section.model_fields.items():
            docstrings = (_docstrings(base).get(name) for base in bases)
            field.description = field.description or next(filter(None, docstrings), None)
        section.model_rebuild(force=True)


def json_schema() -> str:
    """Return the text of the JSON schema, in which a study's `kind` decides its other keys."""
    _describe_keys()
    schema = Config.model_json_schema()
    kinds = []
    for kind in studies.KINDS:
        kind_schema = studies.find(kind).model_json_schema()
        kind_schema["properties"]["kind"] = {"const": kind}
        kinds.append(kind_schema)
    names = {"description": f"A folder's name: {NAME_PATTERN}"}
    schema["properties"]["studies"] |= {
        "additionalProperties": {"oneOf": kinds},
        "propertyNames": names,
    }
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


def _format_default(value: Any) -> str:
    """Return a key's default for the table: blank if it is empty, and 1/16 for 0.0625."""
    if value is None:
        return ""
    if isinstance(value, tuple):
        items = ", ".join(_format_default(item) for item in value)
        return f"[{items}]" if len(value) > 1 else items
    if isinstance(value, dict):  # A start is shown by its name. Other sections are empty.
        return str(value.get("name", ""))
    if isinstance(value, float):
        is_fraction = 0 < value < 1 and (1 / value).is_integer() and 1 / value % 10 != 0
        return f"1/{1 / value:.0f}" if is_fraction else f"{value:g}"
    return str(value)


def _prose(docstring: str) -> str:
    """Return a docstring's paragraphs, with each sentence on a line of its own."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in docstring.split("\n\n"))
    return re.sub(r"\. (?=[A-Z`])", ".\n", "\n\n".join(paragraphs))


def _markdown_section(
    title: str, settings: type[Settings], explained: dict[str, Any]
) -> Iterable[str]:
    """Yield the lines of the page for one class of settings, with a table of its keys.

    `explained` has the fields that are explained elsewhere. A key that means the same here gets no
    row, and is mentioned only if its default differs.
    """
    yield f"\n## {title}\n\n{_prose(settings.__doc__ or '')}"
    rows, defaults = [], []
    for key, field in settings.fields_by_key().items():
        default = "required" if field.is_required() else _format_default(field.default)
        earlier = explained.get(key)
        if earlier is None or field.description not in (None, earlier.description):
            rows.append(f"| `{key}` | {default} | {' '.join((field.description or '').split())} |")
        elif field.default != earlier.default:
            defaults.append(f"`{key}: {default or 'null'}`")
    if defaults:
        yield f"\nIt changes these defaults: {', '.join(defaults)}."
    if rows:
        yield from ("", "| key | default | meaning |", "|---|---|---|", *rows)


def markdown() -> str:
    """Return the text of the reference page. A model's keys have a page of their own."""
    _describe_keys()
    study_fields = studies.Study.fields_by_key()
    grid_fields = Grid.fields_by_key()
    model_fields = {key: field for key, field in study_fields.items() if key in _KEYS_OF_A_MODEL}
    lines = [
        "# Config reference\n",
        "This page lists the keys of a config, which [Writing a study](studies.md) introduces.",
        "The [glossary](glossary.md) defines its terms and symbols.",
        "`python -m sgdlimit.config.reference` makes the page from the source.\n",
        "A study also takes [a model's keys](model.md), [equations](equations.md) and a `start`.",
        f"By default `k` is {study_fields['k'].default}.",
        *_markdown_section("Top level", Config, {}),
        *_markdown_section("Every study", studies.Study, model_fields),
        *_markdown_section("Grids", Grid, study_fields),
    ]
    for kind in studies.KINDS:
        study_class = studies.find(kind)
        if issubclass(study_class, Grid):
            lines += _markdown_section(f"`kind: {kind}`, a grid", study_class, grid_fields)
        else:
            lines += _markdown_section(f"`kind: {kind}`", study_class, study_fields)
    lines += _markdown_section("`cluster`", ClusterSettings, {})
    return "\n".join([*lines, *_markdown_section("`limits`", Limits, {}), ""])


FILES = {"workflow/schemas/config.schema.json": json_schema, "docs/config-reference.md": markdown}

if __name__ == "__main__":
    for name, make in FILES.items():
        Path(name).write_text(make(), encoding="utf-8")
