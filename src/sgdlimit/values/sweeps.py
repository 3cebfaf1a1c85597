"""Keys that usually take one value, and in a grid may take several."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, WrapValidator
from pydantic.fields import FieldInfo

from sgdlimit import checks
from sgdlimit.problem import spectrum
from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.options import Count, Eigenvalues, Number, PerTeacher
from sgdlimit.values import formulas, kinds, numbers
from sgdlimit.values.blocks import is_empty


class Several(list[Any]):
    """The values of a swept key. A plain list or tuple may be one value, such as a row."""


def is_whole(key: str) -> bool:
    return key in formulas.SIZES or isinstance(OPTIONS.get(key), Count)


def is_numeric(key: str) -> bool:
    of_the_model = key in ("gamma", "gamma_eff", "noise", "dt")
    return of_the_model or is_whole(key) or isinstance(OPTIONS.get(key), Number)


def _is_part_of_a_row(item: object) -> bool:
    if isinstance(item, str):
        return not re.search(spectrum.FILE_ENDING, item)
    return isinstance(item, int | float | np.number)


def _alternatives(key: str, value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return numbers.geometric(value, is_whole(key)) if is_numeric(key) else [value]
    items = checks.listed("it", value, kinds.LONGEST_LIST)
    is_a_row = isinstance(OPTIONS.get(key), PerTeacher | Eigenvalues) and np.iterable(value)
    if is_a_row and not isinstance(value, str) and all(map(_is_part_of_a_row, items)):
        return [items]
    if not items:
        raise ValueError("must hold at least one value")
    return items


def _validator(key: str, default: Any) -> WrapValidator:
    def validate(value: Any, one: Callable[[Any], Any]) -> Any:
        parse = formulas.or_formula(one) if is_numeric(key) else one
        given = (default if is_empty(each) else each for each in _alternatives(key, value))
        found = list({repr(each): each for each in map(parse, given)}.values())
        if is_numeric(key):  # Other values stay in the order that they were given in.
            found.sort(key=lambda item: (item is not None, isinstance(item, str), item))
        return found[0] if len(found) == 1 else Several(found)

    return WrapValidator(validate)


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
    kind: Any = Annotated[
        field.rebuild_annotation(), _validator(key, field.default), _OrSeveral(key)
    ]
    return kind, Field(field.default, description=field.description)
