"""`Pipeline`: from texts to ranked texts."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax

from jaxbeam import models
from jaxbeam.adapters.ensemble import ensemble
from jaxbeam.api.running import SearchFunction
from jaxbeam.core import display
from jaxbeam.core.model import Model
from jaxbeam.core.result import Result, Status
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.text import keywords, settings
from jaxbeam.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One output. `text` has no special tokens, and for a language model leaves out the prompt."""

    text: str
    tokens: list[int]
    score: float
    status: Status


class Hypotheses(display.Printable, list[Hypothesis]):
    """One input's hypotheses, best first: a list that prints as a table."""

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"score": f"{x.score:.4f}", "status": x.status.name.lower(), "text": x.text}
            for x in self
        ]


class Outputs(display.Printable, list[Hypotheses]):
    """Each input's hypotheses: a list that prints as a table."""

    def rows(self) -> list[dict[str, Any]]:
        return [{"input": index, **row} for index, own in enumerate(self) for row in own.rows()]


class Pipeline:
    """A model with its tokenizer and settings.

    A call, `search` and `stream` take settings as keywords. They override those given to `load`,
    which override the config file, then the checkpoint's generation_config.json. Keywords of the
    searches, such as `processors` or a `rule` object, are passed on.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        layers: Sequence[dict[str, Any]],
        max_source_length: int | None,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._layers, self._max_source_length = layers, max_source_length

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        dtype: str | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **overrides: Any,
    ) -> Self:
        """Returns the pipeline of a checkpoint, by hub name or folder. `config` is a TOML file."""
        layers = [
            {} if config is None else settings.read_config(config),
            _checked({"model": model, "dtype": dtype, **overrides}),
        ]
        values = settings.resolve(*layers)
        keywords.check_size(values)
        checkpoint = Checkpoint(values["model"])
        own, ignored = settings.from_generation_config(
            checkpoint.json("generation_config.json", required=False)
        )
        if ignored:
            warnings.warn(f"Ignoring {', '.join(ignored)} in generation_config.json.", stacklevel=2)

        def load(source: Checkpoint) -> Model:
            return models.load(source, values["dtype"], bake_weights=values["bake_weights"])

        loaded, tokenizer = load(checkpoint), Tokenizer(checkpoint)
        if values["fuse"] is not None:
            other = Checkpoint(values["fuse"])
            if Tokenizer(other).vocabulary != tokenizer.vocabulary:
                raise ValueError(
                    f"fuse needs a checkpoint with the same vocabulary, and {other.name!r} "
                    "has another."
                )
            loaded = ensemble(
                [loaded, load(other)], [1 - values["fuse_weight"], values["fuse_weight"]]
            )
        return cls(
            loaded,
            tokenizer,
            [own, *layers],
            checkpoint.json("config.json").get("n_positions", 512),
        )

    def __call__(self, texts: str | Iterable[str], **overrides: Any) -> Outputs:
        """Returns the hypotheses of each text, in order. A lone string counts as one text."""
        values = self.settings(**overrides)
        prompts = self._encode_all(texts, values)
        return Outputs(self.generate(prompts, range(len(prompts)), values) if prompts else [])

    def search(self, texts: str | Iterable[str], **overrides: Any) -> Result:
        """Returns the `Result`, with token scores, attention and, if asked for, the tree."""
        values = self.settings(**overrides)
        prompts = self._encode_all(texts, values)
        search, options = self._keywords(range(len(prompts)), values)
        return search(self.model, prompts, **options)

    def stream(self, text: str, **overrides: Any) -> Iterator[str]:
        """Yields the best hypothesis's text in pieces, each final and made of whole characters."""
        values = self.settings(**overrides)
        return (piece for piece, _ in self.pieces(self.encode(text, values), 0, values) if piece)

    def prepare(self, texts: str | Iterable[str], **overrides: Any) -> None:
        """Compiles all that calls like this one will need, baked weights too. Returns None."""
        values = self.settings(**overrides)
        prompts = self._encode_all(texts, values)
        search, options = self._keywords(range(len(prompts)), {"return_extras": False} | values)
        if prompts:
            search.prepare(self.model, prompts, **options)

    def settings(self, **overrides: Any) -> dict[str, Any]:
        """Returns every setting, as a call with these keywords would have it."""
        if fixed := sorted(overrides.keys() & settings.LOADING.keys()):
            raise TypeError(f"Give {', '.join(fixed)} to Pipeline.load, not to a call.")
        return settings.resolve(*self._layers, _checked(overrides))

    def encode(
        self, text: str, values: dict[str, Any] | None = None, name: str = "The text"
    ) -> list[int]:
        """Returns the prompt for `text` under the settings `values`, or refuses it by `name`."""
        values = self.settings() if values is None else values
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, got {type(text).__name__}.")
        if not (text := values["task_prefix"] + text):
            raise ValueError(f"{name} is empty.")
        if values["system"] is not None and not values["chat"]:
            raise ValueError("system is a chat's first message: turn chat on.")
        if values["chat"]:
            text = self.tokenizer.chat(text, values["system"])
        ids = self.tokenizer.encode(text, special_tokens=not values["chat"])

        context, new = self.model.traits.max_length, values["max_new_tokens"]
        if self.model.traits.start_id is None and context is not None and len(ids) + new > context:
            raise ValueError(
                f"{name} has {len(ids)} tokens, which with max_new_tokens={new} is more than the "
                f"model's context of {context}. Shorten it or lower max_new_tokens."
            )
        most = values["max_input_tokens"] or (
            None if self.model.traits.start_id is None else self._max_source_length
        )
        if most is not None and len(ids) > most:
            raise ValueError(
                f"{name} has {len(ids)} tokens, more than the limit of {most}. Split it, or "
                "raise max_input_tokens."
            )
        return ids

    def generate(
        self, prompts: list[list[int]], numbers: Sequence[int], values: dict[str, Any]
    ) -> list[Hypotheses]:
        """Returns the hypotheses of encoded prompts. Their `numbers` seed their samples."""
        search, options = self._keywords(numbers, {"return_extras": False} | values)
        return self._read(search(self.model, prompts, **options), values)

    def pieces(
        self, prompt: list[int], number: int, values: dict[str, Any]
    ) -> Iterator[tuple[str, Hypotheses | None]]:
        """Yields an encoded prompt's output piece by piece and, with the last, the hypotheses."""
        tokens, sent = [], 0
        search, options = self._keywords([number], values | {"return_extras": False})
        for update in search.stream(self.model, [prompt], **options):
            tokens += update.tokens[0]
            text = self._text(tokens, values)
            # Part of a character decodes as U+FFFD, until the rest of it comes.
            whole = text if update.result else text.rstrip("\ufffd")
            yield whole[sent:], self._read(update.result, values)[0] if update.result else None
            sent = max(sent, len(whole))

    def _encode_all(self, texts: str | Iterable[str], values: dict[str, Any]) -> list[list[int]]:
        listed = [texts] if isinstance(texts, str) else texts
        return [self.encode(text, values, f"texts[{index}]") for index, text in enumerate(listed)]

    def _keywords(
        self, numbers: Sequence[int], values: dict[str, Any]
    ) -> tuple[SearchFunction[...], dict[str, Any]]:
        return keywords.build(values, self.tokenizer, self._continues(values), numbers)

    def _continues(self, values: dict[str, Any]) -> bool:
        return self.model.traits.start_id is None and not values["chat"]

    def _text(self, tokens: list[int], values: dict[str, Any]) -> str:
        text = self.tokenizer.decode(tokens, continuing=self._continues(values))
        # A choice comes back as it was given, without the space that joined it to the prompt.
        was_joined = any(choice.startswith(text[1:]) for choice in values["choices"] or ())
        return text.removeprefix(" ") if was_joined else text

    def _read(self, result: Result, values: dict[str, Any]) -> list[Hypotheses]:
        scores, status = jax.device_get((result.scores, result.status))
        return [
            Hypotheses(
                Hypothesis(self._text(ids, values), ids, float(score), Status(why))
                for ids, score, why in zip(outputs, scores[b][found], status[b][found], strict=True)
            )
            for b, (outputs, found) in enumerate(
                zip(result.to_lists(), status != Status.EMPTY, strict=True)
            )
        ]


def _checked(overrides: dict[str, Any]) -> dict[str, Any]:
    objects = [
        name
        for name in ("rule", "brevity_penalty")
        if not isinstance(overrides.get(name), str | float | int | None)
    ]
    return settings.checked(overrides, also=[*keywords.NATIVE, *objects])
