"""Reads config.json, and refuses what would change the output but is not implemented."""

from collections.abc import Collection
from typing import Any

from jaxbeam.models.checkpoint import CheckpointError

_REQUIRED: Any = object()


class Config:
    """The fields of one JSON object."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name, self.fields = name, fields

    def get(self, field: str, default: Any = _REQUIRED) -> Any:
        """Returns a field; null counts as missing."""
        value = self.fields.get(field)
        if value is None and default is _REQUIRED:
            raise CheckpointError(f"config.json of {self.name!r} lacks {field!r}.")
        return default if value is None else value

    def size(self, field: str, default: Any = _REQUIRED) -> int:
        """Returns a field that counts something."""
        if type(value := self.get(field, default)) is not int or value < 1:
            raise CheckpointError(
                f"config.json of {self.name!r} has {field}={value!r}, but it must be an integer of "
                "at least 1."
            )
        return value

    def one_of(self, field: str, supported: Collection[Any], default: Any = _REQUIRED) -> Any:
        """Returns a field, if its value is one that is implemented."""
        if (value := self.get(field, default)) not in list(supported):
            raise CheckpointError(
                f"config.json of {self.name!r} has {field}={value!r}, which is not supported; "
                f"use a checkpoint with {' or '.join(map(repr, supported))}."
            )
        return value

    def expect(self, **values: Any) -> None:
        """Refuses each of these fields unless it is missing or has the value given."""
        for field, value in values.items():
            self.one_of(field, [value], value)
