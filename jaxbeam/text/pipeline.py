"""`Pipeline`: from texts to ranked texts."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from jaxbeam.core.result import Result
from jaxbeam.text import decoding, parts, prompts, scoring
from jaxbeam.text.hypotheses import Hypotheses, Outputs
from jaxbeam.text.hypotheses import Hypothesis as Hypothesis
from jaxbeam.text.keywords import Keywords, LoadKeywords
from jaxbeam.text.layers import Values
from jaxbeam.text.parts import Parts
from jaxbeam.text.prompts import Input, Prompt, Request

Inputs = Input | Iterable[Input]
Each = Sequence[Keywords | Mapping[str, Any] | None] | None


class Pipeline:
    """A model with its tokenizer and settings.

    An input is a string, or a chat: a list of messages such as `{"role": "user", "content": "Hi"}`.
    Every method takes settings as keywords. They override those given to `load`, which override the
    config file, then the checkpoint's generation config. Keywords of the searches, such as
    `processors` or a `rule` object, are passed on.
    """

    def __init__(self, loaded: Parts) -> None:
        self.parts, self.model, self.tokenizer = loaded, loaded.model, loaded.tokenizer

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] | None = None,
        dtype: str | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        **overrides: Unpack[LoadKeywords],
    ) -> Self:
        """Returns the pipeline of a checkpoint, by hub name or folder. `config` is a TOML file."""
        loaded = parts.load(config, {"model": model, "dtype": dtype, **overrides})
        kind: Any = cls
        if loaded.checkpoint.json("config.json")["model_type"] == "whisper":
            from jaxbeam.speech.pipeline import SpeechPipeline as kind
        pipeline = kind(loaded)
        pipeline.settings()  # Refuses those that do not fit the model.
        return pipeline

    def __call__(
        self, texts: Inputs, *, each: Each = None, **overrides: Unpack[Keywords]
    ) -> Outputs:
        """Returns the hypotheses of each input, best first. A lone string or chat counts as one.

        `each` holds a dict of settings for each input, which override all others.
        """
        return Outputs(decoding.decode(self.parts, self._requests(texts, each, overrides)))

    def stream(self, text: Input, **overrides: Unpack[Keywords]) -> Iterator[str]:
        """Yields the best hypothesis's text in pieces, each final and made of whole characters."""
        request = prompts.request(self.parts, text, self.settings(**overrides), 0, "The text")
        return (piece for piece, _ in decoding.stream(self.parts, request) if piece)

    def score(
        self,
        texts: Inputs,
        candidates: Sequence[Sequence[str]],
        *,
        each: Each = None,
        **overrides: Unpack[Keywords],
    ) -> Outputs:
        """Returns each input's candidates in the order given, scored by total log-probability.

        `candidates` holds a list of strings for each input, or is that list for a lone input.
        """
        listed = _listed(texts)
        candidates = scoring.per_input(candidates, len(listed), _is_lone(texts))
        own = self._own_settings(len(listed), each, overrides)
        lists = [
            scoring.read(self.parts, text, candidates[index], own[index], f"texts[{index}]")
            for index, text in enumerate(listed)
        ]
        return Outputs(scoring.scored(self.parts, lists, self.settings(**overrides)["batch_size"]))

    def search(self, texts: Inputs, **overrides: Unpack[Keywords]) -> Result:
        """Returns the `Result`, with token scores, attention and, if asked for, the tree."""
        requests = self._requests(texts, None, {"return_extras": True, **overrides})
        for index, request in enumerate(requests):
            if not request.prompts:
                raise ValueError(f"texts[{index}] is empty.")
            if len(request.prompts) > 1 or any(request.gaps):
                raise ValueError(
                    f"texts[{index}] has several sentences, and a Result has one row for each "
                    "text. Give them apart, or turn split_sentences off."
                )
        rows = [request.prompts[0] for request in requests]
        if len({row.continues for row in rows}) != 1:
            raise ValueError("search needs one or more inputs, all to continue or all to answer.")
        return decoding.plan(self.parts, rows).run()

    def prepare(self, texts: Inputs, *, each: Each = None, **overrides: Unpack[Keywords]) -> None:
        """Compiles all that calls like this one will need, baked weights too. Returns None."""
        decoding.decode(self.parts, self._requests(texts, each, overrides), prepares=True)

    def settings(self, **overrides: Unpack[Keywords]) -> Values:
        """Returns every setting, as a call with these keywords would have it."""
        return self.layered(overrides)

    def encode(
        self, text: Input, values: Values | None = None, name: str = "The text"
    ) -> list[int]:
        """Returns the prompt for `text` under the settings `values`, or refuses it by `name`."""
        return prompts.encode(self.parts, text, self.settings() if values is None else values, name)

    def generate(
        self, prompts: list[list[int]], numbers: Sequence[int], values: Values
    ) -> list[Hypotheses]:
        """Returns the hypotheses of encoded prompts. Their `numbers` seed their samples."""
        rows = [self._row(*pair, values) for pair in zip(prompts, numbers, strict=True)]
        return decoding.decode_rows(self.parts, rows)

    def pieces(
        self, prompt: list[int], number: int, values: Values
    ) -> Iterator[tuple[str, Hypotheses | None]]:
        """Yields an encoded prompt's output piece by piece and, with the last, the hypotheses."""
        return decoding.plan(self.parts, [self._row(prompt, number, values)]).stream()

    def layered(self, *overrides: Mapping[str, Any]) -> Values:
        """Returns every setting, with these dicts laid over those of `load` in turn."""
        values = self.parts.settings(*overrides)
        _refuse_speech(values)
        return values

    def _row(self, ids: list[int], number: int, values: Values) -> Prompt:
        return Prompt(ids, values, number, prompts.continues(self.parts, "", values))

    def _own_settings(self, count: int, each: Any, overrides: Mapping[str, Any]) -> list[Values]:
        shared = self.layered(overrides)
        if each is None:
            return [shared] * count
        if not isinstance(each, list | tuple) or len(each) != count:
            raise ValueError(f"each must be a list with a dict for each of the {count} texts.")
        own = []
        for index, layer in enumerate(each):
            try:
                if not isinstance(layer, Mapping | None):
                    raise TypeError(f"It must be a dict of settings, got {layer!r}.")
                own.append(self.layered(overrides, layer) if layer else shared)
            except (TypeError, ValueError) as error:
                raise type(error)(f"each[{index}]: {error}") from None
        return own

    def _requests(self, texts: Inputs, each: Each, overrides: Mapping[str, Any]) -> list[Request]:
        listed = _listed(texts)
        own = self._own_settings(len(listed), each, overrides)
        # An input with a seed of its own gets the samples that it would get alone.
        numbers = [0 if each and "seed" in (each[i] or ()) else i for i in range(len(listed))]
        return [
            prompts.request(self.parts, text, own[index], numbers[index], f"texts[{index}]")
            for index, text in enumerate(listed)
        ]


def _is_lone(texts: Any) -> bool:
    is_chat = isinstance(texts, list | tuple) and len(texts) > 0 and isinstance(texts[0], Mapping)
    return is_chat or isinstance(texts, str | Mapping) or not isinstance(texts, Iterable)


def _listed(texts: Any) -> list[Input]:
    return [texts] if _is_lone(texts) else list(texts)


def _refuse_speech(values: Values) -> None:
    for name in ("task", "timestamps", "initial_prompt"):
        if values[name]:
            raise ValueError(f"{name} is for speech, and this model reads text.")
