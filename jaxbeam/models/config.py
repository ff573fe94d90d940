"""Reads config.json, and refuses what would change the output but is not implemented."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from jaxbeam.models.errors import CheckpointError

_REQUIRED: Any = object()


class Config:
    """The fields of config.json, or of an object in it. A field that is null counts as missing.

    A method that is given no `default` refuses a missing field by name.
    """

    def __init__(self, name: str, fields: Mapping[str, Any], path: str = "") -> None:
        self.name, self.fields, self._path = name, dict(fields), path

    def get(self, field: str, default: Any = _REQUIRED) -> Any:
        """Returns a field."""
        value = self.fields.get(field)
        if value is None and default is _REQUIRED:
            raise CheckpointError(f"config.json of {self.name!r} lacks {self._path + field!r}.")
        return default if value is None else value

    def size(self, field: str, default: Any = _REQUIRED, least: int = 1) -> Any:
        """Returns a field that counts something."""
        value = self.get(field, default)
        if value is not None and (type(value) is not int or value < least):
            self.refuse(field, f"but it must be an integer of at least {least}")
        return value

    def quotient(self, field: str, divisor: str) -> int:
        """Returns one size divided by another, which must leave no remainder."""
        quotient, remainder = divmod(self.size(field), self.size(divisor))
        if remainder:
            self.refuse(divisor, f"which does not divide {field}={self.size(field)}")
        return quotient

    def number(self, field: str, default: Any = _REQUIRED) -> Any:
        """Returns a field that is a positive number."""
        value = self.get(field, default)
        if value is not None and (type(value) not in (int, float) or not 0 < value < math.inf):
            self.refuse(field, "but it must be a positive number")
        return value

    def flag(self, field: str, default: bool = False) -> bool:
        """Returns a field that is true or false."""
        return bool(self.one_of(field, (True, False), default))

    def one_of(self, field: str, supported: Collection[Any], default: Any = _REQUIRED) -> Any:
        """Returns a field, if its value is one that is implemented."""
        if (value := self.get(field, default)) not in list(supported):
            choices = " or ".join(map(repr, supported))
            self.refuse(field, f"which is not supported; use a checkpoint with {choices}")
        return value

    def expect(self, **values: Any) -> None:
        """Refuses each of these fields unless it is missing or has the value given."""
        for field, value in values.items():
            self.one_of(field, [value], value)

    def section(self, field: str, defaults: Mapping[str, Any] | None = None) -> "Config":
        """Returns the object in a field, with `defaults` for what it leaves out."""
        if not isinstance(fields := self.get(field, {}), dict):
            self.refuse(field, "but it must be an object")
        return Config(self.name, {**(defaults or {}), **fields}, f"{self._path}{field}.")

    def refuse(self, field: str, reason: str) -> NoReturn:
        """Raises a `CheckpointError` that gives the field, its value and the `reason`."""
        raise CheckpointError(
            f"config.json of {self.name!r} has {self._path}{field}={self.fields.get(field)!r}, "
            f"{reason}."
        )
