"""Keys that usually take one value, and in a grid may take several."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, WrapValidator
from pydantic.fields import FieldInfo

from sgdlimit import checks
from sgdlimit.problem.keys import spectrum, tables
from sgdlimit.problem.keys.keys import OPTIONS
from sgdlimit.problem.keys.options import (
    Count,
    Eigenvalues,
    LineNames,
    NamedNumbers,
    Number,
    PerTeacher,
)
from sgdlimit.values import formulas, kinds, numbers
from sgdlimit.values.blocks import is_empty
from sgdlimit.values.options import named


class Several(list[Any]):
    """The values of a swept key. A plain list or tuple may be one value, such as a row."""


PARAMETER = "parameters."  # In a grid, a parameter's key is its name after this.


def is_whole(key: str) -> bool:
    return key in formulas.SIZES or isinstance(OPTIONS.get(key), Count)


def is_numeric(key: str) -> bool:
    of_the_model = key in ("gamma", "gamma_eff", "noise", "dt") or key.startswith(PARAMETER)
    return of_the_model or is_whole(key) or isinstance(OPTIONS.get(key), Number)


def are_sorted(key: str, values: list[Any]) -> bool:
    """Whether a sweep sorts these values. Others stay in the order that they were given in."""
    return is_numeric(key) and not any(map(tables.is_a_table, values))


def _is_part_of_a_row(item: object) -> bool:
    if isinstance(item, str):
        return not re.search(spectrum.FILE_ENDING, item)
    return isinstance(item, int | float | np.number)


def _alternatives(key: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        is_a_range = is_numeric(key) and not tables.is_a_table(value)
        return numbers.geometric(value, is_whole(key)) if is_a_range else [value]
    items = checks.listed("it", value, kinds.LONGEST_LIST)
    is_a_row = isinstance(OPTIONS.get(key), PerTeacher | Eigenvalues) and np.iterable(value)
    if is_a_row and not isinstance(value, str) and all(map(_is_part_of_a_row, items)):
        return [items]
    if not items:
        raise ValueError("must hold at least one value")
    return items


def _one_or_several(key: str, default: Any, value: Any, one: Callable[[Any], Any]) -> Any:
    parse = formulas.or_formula(one) if is_numeric(key) else one
    given = (default if is_empty(each) else each for each in _alternatives(key, value))
    found = list({repr(each): each for each in map(parse, given)}.values())
    if are_sorted(key, found):
        found.sort(key=lambda item: (item is not None, isinstance(item, str), item))
    return found[0] if len(found) == 1 else Several(found)


@dataclass(frozen=True)
class _OrSeveral:
    """Widens a key's JSON schema."""

    key: str

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        one = handler(schema)
        forms = [one, {"type": "array", "items": one, "minItems": 1}]
        return {"anyOf": [*forms, kinds.RANGE] if is_numeric(self.key) else forms}


def sweepable(key: str, field: FieldInfo) -> Any:
    """The field again, for `create_model`. Its value may now be `Several`."""
    validator = WrapValidator(lambda value, one: _one_or_several(key, field.default, value, one))
    kind: Any = Annotated[field.rebuild_annotation(), validator, _OrSeveral(key)]
    if isinstance(option := OPTIONS.get(key), NamedNumbers):
        one = kinds.or_table(numbers.number)
        kind = named(option, lambda value: _one_or_several(PARAMETER, None, value, one)) | None
    elif isinstance(option, LineNames):  # Its list is one value.
        kind = field.rebuild_annotation()
    return kind, Field(field.default, description=field.description)
