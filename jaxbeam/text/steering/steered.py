"""`steer`: from settings and prompts to what a search needs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxbeam.core import checks
from jaxbeam.processors.base import Processor
from jaxbeam.text.steering import choices, guides, phrases, reading
from jaxbeam.text.steering.automata import TooLargeError
from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.openings import Opening, opening
from jaxbeam.text.steering.reading import Decode
from jaxbeam.text.steering.vocabulary import Vocabulary

_FEW_PROMPTS = 8  # For so few, one program for requests with and without `stop` is worth a lookup.
_GUIDED = ("stop", "suppress", "require", "regex", "json_schema")


@dataclasses.dataclass(frozen=True)
class Steered:
    """How to search, and how to read the results.

    Attributes:
        prompts: The ids to decode from.
        keywords: For the search.
        processors: They go after the penalties and before the sampling filters.
        vocabulary: The tokens.
        reader: None if nothing is asked of the text.
        hidden: For each prompt, how many bytes come before the text, and whether a space may too.
        omitted: For each prompt, the forced tokens that its results leave out, if they do.
        merges_texts: Hypotheses that differ only in their spelling are one result.
    """

    prompts: list[list[int]]
    keywords: dict[str, Any]
    processors: list[Processor]
    vocabulary: Vocabulary
    reader: reading.Reader | None = None
    hidden: Sequence[tuple[int, bool]] = ()
    omitted: Sequence[list[int]] = ()
    merges_texts: bool = False

    def text(self, index: int, tokens: Sequence[int], plain: Decode) -> str:
        """Returns the text of a hypothesis of input `index`. `plain` is transformers' decoding."""
        if self.reader is None:
            return plain(tokens)
        return self._read(index, tokens, final=True)

    def settled_text(self, index: int, tokens: Sequence[int], plain: Decode) -> str:
        """Returns the start of `text` that no later token can change, in whole characters."""
        if self.reader is None:
            return reading.settled_plainly(self.vocabulary, tokens, plain)
        return self._read(index, tokens, final=False)

    def without_prefix(self) -> Self:
        """Returns the same for a search with `return_prefix=False`."""
        return dataclasses.replace(self, omitted=self.keywords.get("forced_prefix", ()))

    def _read(self, index: int, tokens: Sequence[int], final: bool) -> str:
        assert self.reader is not None
        if not self.omitted:
            return self.reader.text(tokens, *self.hidden[index], final)
        whole = self.reader.text([*self.omitted[index], *tokens], *self.hidden[index], final)
        return whole[len(self.reader.settings.forced) :]


def steer(
    vocabulary: Vocabulary,
    settings: Constraints,
    prompts: Sequence[Sequence[int]],
    continues_prompt: bool,
) -> Steered:
    """Returns how to decode `prompts` so that the outputs hold to `settings`.

    Args:
        vocabulary: The model's tokens.
        settings: What is asked.
        prompts: Lists of ids.
        continues_prompt: The output carries on the prompt's text, and is not a new one.
    """
    settings = settings.checked()
    idle: list[Processor] = [guides.blank(vocabulary.size)] if len(prompts) <= _FEW_PROMPTS else []
    is_asked = settings.given(*_GUIDED, "boost", "choices", "forced_prefix") or settings.heal_prompt
    if not (is_asked and prompts):
        return Steered(list(map(list, prompts)), {}, idle, vocabulary)

    vocabulary = vocabulary.with_controls if settings.special_tokens else vocabulary
    openings = [opening(vocabulary, settings, prompt, continues_prompt) for prompt in prompts]
    starts = {x: _Start.of(vocabulary, settings, x) for x in set(openings)}
    each = [starts[x] for x in openings]
    keywords = _keywords(vocabulary, settings, each)
    guided = dataclasses.replace(settings, boost=None, boost_bonus=None)
    with _refusing_size(settings.name):
        if settings.choices:
            chain = [choices.processor(vocabulary, guided, openings)]
        else:
            chain = _guide(vocabulary, guided, each, "required_phrases" in keywords)
    if settings.boost:
        lots = phrases.in_lots(settings.boost)
        chain += [_reward(vocabulary, lot, settings.boost_bonus, openings) for lot in lots]
    cut = [list(ids[:-1] if x.healed else ids) for ids, x in zip(prompts, openings, strict=True)]
    hidden = [start.hidden for start in each]
    reader = reading.Reader(vocabulary, settings)
    merges_texts = settings.given(*_GUIDED, "boost", "choices", "forced_prefix") != ["stop"]
    return Steered(cut, keywords, chain, vocabulary, reader, hidden, merges_texts=merges_texts)


class _Start(NamedTuple):
    """How one prompt's outputs begin: `prefix` is for the search, and `hidden` for the reader."""

    prefix: list[int]
    lead: guides.Lead
    hidden: tuple[int, bool]

    @classmethod
    def of(cls, vocabulary: Vocabulary, settings: Constraints, x: Opening) -> Self:
        lead, hidden = guides.Lead(x.healed, x.in_word, x.drops_space), len(x.healed)
        if settings.forced_prefix is None or (settings.choices and settings.forced):
            return cls([], lead, (hidden, x.drops_space))
        (tokens,) = x.spell(vocabulary, "forced_prefix", [settings.forced_prefix])
        if not settings.forced:
            return cls(tokens, lead, (hidden, x.drops_space))
        # The last token is left open, so that the model can finish its word.
        hidden = len(vocabulary.read(tokens)) - len(settings.forced.encode())
        in_word = x.in_word and hidden == len(x.healed)
        lead = guides.Lead(vocabulary.read(tokens[-1:]), in_word, False)
        return cls(tokens[:-1], lead, (hidden, False))


def _keywords(
    vocabulary: Vocabulary, settings: Constraints, starts: Sequence[_Start]
) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if settings.prefix_bias or (settings.forced and not settings.choices):
        keywords["forced_prefix"] = [start.prefix for start in starts]
        keywords["prefix_bias"] = settings.prefix_bias or 0.0
    if settings.choices:
        return keywords
    if controls := [x for x in settings.stop or () if x in vocabulary.controls]:
        keywords["stop_sequences"] = [[vocabulary.controls[x]] for x in controls]
    if len(required := settings.require or ()) > guides.MOST_REQUIRED:
        spellings = phrases.as_words(vocabulary, "require", required)[1]
        keywords["required_phrases"] = [spellings] * len(starts)
    return keywords


def _guide(
    vocabulary: Vocabulary, settings: Constraints, starts: Sequence[_Start], requires_ids: bool
) -> list[Processor]:
    """Returns the guides that are needed. With `requires_ids`, the search finds the phrases."""
    leads = {lead: row for row, lead in enumerate(dict.fromkeys(x.lead for x in starts))}
    if not (settings.given(*_GUIDED) or any(lead.token for lead in leads)):
        return []
    first, *others = phrases.in_lots(settings.suppress or ()) or [()]
    shares = [dataclasses.replace(settings, suppress=first or None)]
    shares += [Constraints(suppress=lot, forced_prefix=settings.forced or None) for lot in others]
    made = [guides.guide(vocabulary, share, tuple(leads), requires_ids) for share in shares]
    rows = np.array([leads[start.lead] for start in starts])
    forced = np.array([len(start.prefix) if settings.forced else 0 for start in starts], np.int32)
    delay = np.int32(bool(settings.forced) and not settings.forced.endswith(" "))
    return [
        x.replace(start=x.start[rows], shortest=x.shortest[rows] + forced, delay=delay)
        for x in made
    ]


def _reward(
    vocabulary: Vocabulary, texts: tuple[str, ...], bonus: float | None, openings: Sequence[Opening]
) -> Processor:
    amount = checks.positive("boost_bonus", 1.0 if bonus is None else bonus)
    with _refusing_size("boost"):
        reward = guides.reward(vocabulary, texts)
    roots = [phrases.IN_WORD if x.in_word else phrases.BETWEEN_WORDS for x in openings]
    return reward.replace(start=np.array(roots, np.int32), bonus=amount)


@contextlib.contextmanager
def _refusing_size(name: str) -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise ValueError(
            f"The automaton for {name} is too large. Use fewer phrases, lower counts or narrower "
            r"classes, such as [a-z] for \w."
        ) from None
