"""The JSON schema and the reference of keys, both made from the config's models.

``python -m sgdlimit.config.reference`` writes them into a checkout.
"""

import inspect
import json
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


def json_schema() -> str:
    schema, kinds = Config.model_json_schema(), []
    for kind in studies.KINDS:
        kinds.append(own := studies.find(kind).model_json_schema())
        own["properties"]["kind"] = {"const": kind}
    names = {"description": f"A folder's name: {NAME_PATTERN}"}
    schema["properties"]["studies"] |= {
        "additionalProperties": {"oneOf": kinds},
        "propertyNames": names,
    }
    return json.dumps(schema, indent=1, ensure_ascii=False) + "\n"


def _default(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        items = ", ".join(_default(item) for item in value)
        return f"[{items}]" if len(value) > 1 else items
    if isinstance(value, dict):
        return str(value.get("name", ""))
    if isinstance(value, float):
        is_fraction = 0 < value < 1 and (1 / value).is_integer() and 1 / value % 10 != 0
        return f"1/{1 / value:.0f}" if is_fraction else f"{value:g}"
    return str(value)


def _section(title: str, model: type[Settings], said: dict[str, Any]) -> Iterable[str]:
    """`said` has each key that an earlier section explains. One that means the same again gets no
    row, and the model's keys have a page of their own."""
    yield f"\n## {title}\n\n{' '.join(inspect.cleandoc(model.__doc__ or '').split())}"
    rows, defaults = [], []
    for key, field in model.fields_by_key().items():
        default = "required" if field.is_required() else _default(field.default)
        earlier = said.get(key)
        if earlier is None or field.description not in (None, earlier.description):
            rows.append(f"| `{key}` | {default} | {' '.join((field.description or '').split())} |")
        elif field.default != earlier.default:
            defaults.append(f"`{key}: {default or 'null'}`")
    if defaults:
        yield f"Its defaults are {', '.join(defaults)}."
    if rows:
        yield from ("", "| key | default | meaning |", "|---|---|---|", *rows)


def markdown() -> str:
    of_study, of_grid = studies.Study.fields_by_key(), Grid.fields_by_key()
    of_model = {key: field for key, field in of_study.items() if key in _KEYS_OF_A_MODEL}
    lines = [
        "# Config reference\n\nThis page is made by `python -m sgdlimit.config.reference`.",
        "Every study also has [a model's keys](model.md), its [equations](equations.md) and its",
        f"`start`. By default `k` is {of_study['k'].default}.",
        *_section("Top level", Config, {}),
        *_section("Every study", studies.Study, of_model),
        *_section("Grids", Grid, of_study),
    ]
    for kind in studies.KINDS:
        model = studies.find(kind)
        title = f"`kind: {kind}`{', a grid' if issubclass(model, Grid) else ''}"
        lines += _section(title, model, of_grid if issubclass(model, Grid) else of_study)
    lines += _section("`cluster`", ClusterSettings, {})
    return "\n".join([*lines, *_section("`limits`", Limits, {}), ""])


FILES = {"workflow/schemas/config.schema.json": json_schema, "docs/config-reference.md": markdown}

if __name__ == "__main__":
    for name, make in FILES.items():
        Path(name).write_text(make(), encoding="utf-8")
