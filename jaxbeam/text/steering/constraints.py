"""What is asked of an output's text."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

_LISTS = ("stop", "suppress", "require", "boost", "choices")


@dataclasses.dataclass(frozen=True)
class Constraints:
    """The fields are the settings of the same names. None means that one is not set."""

    stop: Sequence[str] | None = None
    suppress: Sequence[str] | None = None
    require: Sequence[str] | None = None
    boost: Sequence[str] | None = None
    boost_bonus: float | None = None
    choices: Sequence[str] | None = None
    forced_prefix: str | None = None
    prefix_bias: float | None = None
    regex: str | None = None
    json_schema: str | dict[str, Any] | None = None
    heal_prompt: bool | None = None
    special_tokens: bool | None = None

    def checked(self) -> "Constraints":
        """Returns the same in a form that can be hashed, without repeats or empty settings."""
        changes: dict[str, Any] = {"forced_prefix": self.forced_prefix or None}
        if self.choices is not None and not self.choices:
            raise ValueError("choices got an empty set: give at least one text.")
        for name in _LISTS:
            texts = getattr(self, name)
            texts = tuple(dict.fromkeys([texts] if isinstance(texts, str) else texts or ()))
            if name != "choices" and "" in texts:
                raise ValueError(f"{name} holds an empty string. Remove it.")
            changes[name] = texts or None
        if not isinstance(self.json_schema, str | None):
            changes["json_schema"] = json.dumps(self.json_schema)
        checked = dataclasses.replace(self, **changes)
        for name in checked.given(*_LISTS, "forced_prefix"):
            try:
                "".join(getattr(checked, name)).encode()
            except UnicodeEncodeError as error:
                half = error.object[error.start]
                raise ValueError(f"{name} holds {half!r}, which is half a character.") from None
        if len(whole := checked.given("choices", "regex", "json_schema")) > 1:
            raise ValueError(
                f"{' and '.join(whole)} cannot be combined: each defines the whole output."
            )
        if self.prefix_bias and checked.forced_prefix is None:
            raise ValueError("prefix_bias needs a forced_prefix to favour.")
        return checked

    @property
    def forced(self) -> str:
        """The text that every output starts with. A prefix that is only favoured is none."""
        return "" if self.prefix_bias else self.forced_prefix or ""

    @property
    def name(self) -> str:
        """The settings that make a promise, for a message."""
        names = ("choices", "regex", "json_schema", "forced_prefix", "require", "suppress", "stop")
        return " and ".join(self.given(*names)) or "heal_prompt"

    def given(self, *names: str) -> list[str]:
        """Returns those of `names` that are set."""
        return [name for name in names if getattr(self, name) is not None]
