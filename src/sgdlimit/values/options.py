"""A block of a config with a key for each option of the model's parts."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator, create_model

from sgdlimit.problem.keys import OPTIONS
from sgdlimit.problem.options import (
    Choice,
    Count,
    Eigenvalues,
    Flag,
    FormulaOf,
    Number,
    Option,
    OtherActivation,
    PerTeacher,
)
from sgdlimit.values import kinds, numbers
from sgdlimit.values.blocks import Settings


def _kind(option: Option) -> Any:
    match option:
        case Number():
            return Annotated[float, PlainValidator(numbers.at_least(option.least)), kinds.ONE]
        case Count():
            return kinds.Count
        case Flag():
            return kinds.Flag
        case Eigenvalues():
            return kinds.SpectrumSpec
        case FormulaOf():
            formula = PlainValidator(lambda value: option.checked(value, 0, ""))
            return Annotated[str, formula, kinds.ONE]
        case Choice():
            return Annotated[str, *kinds.one_of(option.name, option.known)]
        case PerTeacher():
            return kinds.Row
        case OtherActivation():
            return kinds.ActivationSpec
    raise TypeError(f"a config cannot hold the option {option.name}")


def _field(option: Option) -> Any:
    kind = _kind(option)
    if option.default is None:
        kind = kind | None
    return kind, Field(option.default, description=option.meaning)


def with_model_options(base: type[Settings]) -> type[Settings]:
    """The block, followed by the options."""
    fields = {name: _field(option) for name, option in OPTIONS.items()}
    return create_model(base.__name__, __base__=base, **fields)
