"""A block of 'key: value' lines, in any letter case."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.fields import FieldInfo

from sgdlimit import checks


class UnknownKeyError(ValueError):
    def __init__(self, key: object, known: Collection[str]) -> None:
        super().__init__(f"unknown key; {checks.suggestion(key, known)}")
        self.key = key if isinstance(key, str) else checks.shown(key)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def by_key(block: object, known: Collection[str]) -> dict[str, Any]:
    """A block's values under the known keys, whatever the letter case that they were given in."""
    if not isinstance(block, Mapping):
        raise ValueError("must be a block of 'key: value' lines")
    found = {}
    for given, value in block.items():
        key = checks.spelling(given, known)
        if key is None:
            raise UnknownKeyError(given, known)
        if key in found:
            raise ValueError(f"the key {key} is repeated")
        found[key] = value
    return found


def filled(block: object, known: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in by_key(block, known).items() if not is_empty(value)}


class Settings(BaseModel):
    """A block of a config."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    # The keys for which blank text, in quotes, is a value of its own.
    free_text: ClassVar[tuple[str, ...]] = ("description", "cache")

    @classmethod
    def fields_by_key(cls) -> dict[str, FieldInfo]:
        """By the keys that a config has them under."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        """Keys in any letter case. An empty value is the default, or None where that is a value."""
        given: dict[str, Any] = {}
        fields = cls.fields_by_key()
        for key, value in by_key(data, fields).items():
            annotation = fields[key].annotation
            if type(None) in get_args(annotation) and is_empty(value):
                given[key] = None
            elif not is_empty(value) or (value is not None and key in cls.free_text):
                given[key] = value
        return cls.completed(given)

    @classmethod
    def completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The given keys, with any defaults that depend on which keys were given."""
        return given
