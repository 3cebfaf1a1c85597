"""A block of a config with a key for each option of the model's parts."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field, PlainValidator, WithJsonSchema, create_model

from sgdlimit.problem.keys.keys import OPTIONS
from sgdlimit.problem.keys.options import (
    Choice,
    Count,
    Eigenvalues,
    Equations,
    Flag,
    FormulaOf,
    FormulaOrTable,
    LineNames,
    NamedNumbers,
    Number,
    Option,
    OtherActivation,
    PerTeacher,
)
from sgdlimit.values import kinds, numbers
from sgdlimit.values.blocks import Settings


def named(option: NamedNumbers, parse: Callable[[Any], Any]) -> Any:
    """A block of values by their names."""

    def validate(block: object) -> dict[str, Any]:
        found = {}
        for name, value in option.names(block).items():
            try:
                found[name] = parse(value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return found

    return Annotated[dict[str, Any], PlainValidator(validate), WithJsonSchema({"type": "object"})]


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
        case FormulaOrTable():
            table = PlainValidator(kinds.or_table(lambda value: option.checked(value, 0, "")))
            return Annotated[
                str | dict[str, Any],
                table,
                WithJsonSchema({"type": ["number", "object", "string"]}),
            ]
        case FormulaOf():
            formula = PlainValidator(lambda value: option.checked(value, 0, ""))
            return Annotated[str, formula, kinds.ONE]
        case Choice():
            return Annotated[str, *kinds.one_of(option.name, option.known)]
        case Equations():
            return kinds.EquationsText
        case NamedNumbers():
            return named(option, kinds.or_table(numbers.number))
        case LineNames():
            names = PlainValidator(lambda value: option.checked(value, 0, ""))
            return Annotated[tuple[str, ...], names, WithJsonSchema({"type": ["array", "string"]})]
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
