"""Between text and token ids, with a checkpoint's tokenizer and chat template."""

import datetime
import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import tokenizers

from jaxbeam.models.checkpoint import Checkpoint, CheckpointError


class Tokenizer:
    """A checkpoint's tokenizer.json. It never truncates or pads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        fields = checkpoint.json("tokenizer.json") | {"truncation": None, "padding": None}
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(fields))
            # tokenizers 1.0 added this step, and transformers still holds many users below 1.0.
            self._inner = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises nothing more specific.
            message = f"tokenizer.json of {checkpoint.name!r} is damaged ({error})."
            raise CheckpointError(message) from None

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Returns the ids of `text`, by default with the model's start or end token."""
        return self._inner.encode(text, add_special_tokens=special_tokens).ids

    def decode(self, ids: Sequence[int], continuing: bool = False) -> str:
        """Returns the text of `ids`, without special tokens.

        Some tokenizers drop a leading space, which `continuing` keeps.
        """
        if not continuing:
            return self._inner.decode(list(ids))
        return self._inner.decode([*self._anchor, *ids]).removeprefix(self._anchor_text)

    def label(self, token: int) -> str:
        """Returns one token's text, or a special token's name."""
        return self.decode([token], continuing=True) or self._inner.id_to_token(token) or str(token)

    def encode_phrase(self, text: str, after_word: bool) -> list[int]:
        """Returns the ids of a piece of output. `after_word` gives a first word its space."""
        ids = self.encode(text, special_tokens=False)
        if (
            after_word
            and text[:1].isalnum()
            and not self.decode(ids, continuing=True).startswith(" ")
        ):
            ids = self.encode(" " + text, special_tokens=False)
        if text.strip() and not self.decode(ids).strip() and text not in self.vocabulary:
            raise ValueError(f"The model's vocabulary cannot spell {text!r}.")
        return ids

    def spellings(self, text: str) -> list[list[int]]:
        """Returns the ids of `text` after a space, and directly after other text."""
        spaced, joined = self.encode_phrase(text, True), self.encode_phrase(text, False)
        # Some tokenizers start every text with a token for a space.
        if len(joined) > 1 and self.label(joined[0]) == " " and not text.startswith(" "):
            joined = joined[1:]
        return [spaced] if spaced == joined else [spaced, joined]

    @functools.cached_property
    def vocabulary(self) -> dict[str, int]:
        """Maps each token's name to its id."""
        return self._inner.get_vocab()

    def chat(self, text: str, system: str | None) -> str:
        """Returns the prompt that asks the model to answer `text`."""
        import jinja2

        turns = {"system": system, "user": text}
        messages = [{"role": role, "content": x} for role, x in turns.items() if x is not None]
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise CheckpointError(
                f"The chat template of {self._checkpoint.name!r} failed: {error}"
            ) from None

    @functools.cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a", special_tokens=False)

    @functools.cached_property
    def _anchor_text(self) -> str:
        return self.decode(self._anchor)

    @functools.cached_property
    def _template(self) -> Any:
        import jinja2.sandbox

        config = self._checkpoint.json("tokenizer_config.json", required=False)
        source = config.get("chat_template")
        if self._checkpoint.has("chat_template.jinja"):
            source = self._checkpoint.path("chat_template.jinja").read_text(encoding="utf-8")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise CheckpointError(
                f"Checkpoint {self._checkpoint.name!r} has no chat template; turn chat off."
            )

        def raise_exception(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, dict | str)
        }
        helpers = {
            "raise_exception": raise_exception,
            "strftime_now": datetime.datetime.now().strftime,
        }
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return sandbox.from_string(source, globals=names | helpers)
