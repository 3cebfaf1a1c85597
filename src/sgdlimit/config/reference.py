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
from sgdlimit.config.limits import Limits
from sgdlimit.config.schema import NAME_PATTERN, Config
from sgdlimit.studies._grid import Grid
from sgdlimit.values.blocks import Settings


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


def _section(title: str, model: type[Settings], parent: type[Settings] = Settings) -> Iterable[str]:
    yield f"\n## {title}\n\n{' '.join(inspect.cleandoc(model.__doc__ or '').split())}"
    if parent is Grid:
        yield "It has the keys of a grid too."
    rows = []
    for key, field in model.fields_by_key().items():
        inherited = parent.fields_by_key().get(key)
        if inherited is None or inherited.default != field.default:
            default = "required" if field.is_required() else _default(field.default)
            meaning = " ".join((field.description or "As above.").split())
            rows.append(f"| `{key}` | {default} | {meaning} |")
    if rows:
        yield from ("", "| key | default | meaning |", "|---|---|---|", *rows)


def markdown() -> str:
    lines = [
        "# Config reference\n\nMade from the models by `python -m sgdlimit.config.reference`.",
        "[Configuration](configuration.md) says how values may be written.",
        *_section("Top level", Config),
        *_section("Every study", studies.Study),
        *_section("Grids", Grid, studies.Study),
    ]
    for kind in studies.KINDS:
        model = studies.find(kind)
        lines += _section(
            f"`kind: {kind}`", model, Grid if issubclass(model, Grid) else studies.Study
        )
    return "\n".join(
        [*lines, *_section("`cluster`", ClusterSettings), *_section("`limits`", Limits), ""]
    )


FILES = {"workflow/schemas/config.schema.json": json_schema, "docs/config-reference.md": markdown}

if __name__ == "__main__":
    for name, make in FILES.items():
        Path(name).write_text(make(), encoding="utf-8")
