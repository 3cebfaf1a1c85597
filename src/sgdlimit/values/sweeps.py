"""Keys that usually take one value, and in a grid may take several."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, WrapValidator
from pydantic.fields import FieldInfo

from sgdlimit import checks
from sgdlimit.problem.keys import OPTIONS, parsing, spectrum, tables
from sgdlimit.problem.keys.options import (
    Eigenvalues,
    Integer,
    LineNames,
    NamedNumbers,
    Number,
    PerTeacher,
)
from sgdlimit.problem.keys.parsing import is_empty
from sgdlimit.values import size_formulas, types
from sgdlimit.values.types import named


class SweptValues(list[Any]):
    """The values of a swept key. A plain list or tuple may be one value, such as a row."""


PARAMETER_PREFIX = "parameters."  # In a grid, a parameter's key is its name after this.


def is_integer_key(key: str) -> bool:
    return key in size_formulas.SIZES or isinstance(OPTIONS.get(key), Integer)


def is_numeric_key(key: str) -> bool:
    of_the_model = key in ("gamma", "gamma_eff", "noise", "dt") or key.startswith(PARAMETER_PREFIX)
    return of_the_model or is_integer_key(key) or isinstance(OPTIONS.get(key), Number)


def are_sorted(key: str, values: list[Any]) -> bool:
    """Whether a sweep sorts these values. Others stay in the order that they were given in."""
    return is_numeric_key(key) and not any(map(tables.is_a_table, values))


def _is_part_of_a_row(item: object) -> bool:
    if isinstance(item, str):
        return not re.search(spectrum.FILE_ENDING, item)
    return isinstance(item, int | float | np.number)


def _alternatives(key: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        is_a_range = is_numeric_key(key) and not tables.is_a_table(value)
        return parsing.geometric(value, is_integer_key(key)) if is_a_range else [value]
    items = checks.as_list("it", value, parsing.MAX_LIST_LENGTH)
    is_a_row = isinstance(OPTIONS.get(key), PerTeacher | Eigenvalues) and np.iterable(value)
    if is_a_row and not isinstance(value, str) and all(map(_is_part_of_a_row, items)):
        return [items]
    if not items:
        raise ValueError("must hold at least one value")
    return items


def _one_or_several(key: str, default: Any, value: Any, one: Callable[[Any], Any]) -> Any:
    parse = size_formulas.or_formula(one) if is_numeric_key(key) else one
    given = (default if is_empty(each) else each for each in _alternatives(key, value))
    found = list({repr(each): each for each in map(parse, given)}.values())
    if are_sorted(key, found):
        found.sort(key=lambda item: (item is not None, isinstance(item, str), item))
    return found[0] if len(found) == 1 else SweptValues(found)


@dataclass(frozen=True)
class _OrSeveral:
    """Widens a key's JSON schema."""

    key: str

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        one = handler(schema)
        forms = [one, {"type": "array", "items": one, "minItems": 1}]
        return {"anyOf": [*forms, types.RANGE] if is_numeric_key(self.key) else forms}


def sweepable(key: str, field: FieldInfo) -> Any:
    """The field again, for `create_model`. Its value may now be `Several`."""
    validator = WrapValidator(lambda value, one: _one_or_several(key, field.default, value, one))
    kind: Any = Annotated[field.rebuild_annotation(), validator, _OrSeveral(key)]
    if isinstance(option := OPTIONS.get(key), NamedNumbers):
        one = types.or_table(parsing.number)
        kind = (
            named(option, lambda value: _one_or_several(PARAMETER_PREFIX, None, value, one)) | None
        )
    elif isinstance(option, LineNames):  # Its list is one value.
        kind = field.rebuild_annotation()
    return kind, Field(field.default, description=field.description)
