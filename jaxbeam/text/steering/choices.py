"""`choices` as text. Each has one spelling, so that it is scored once and as the model knows it."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxbeam import processors
from jaxbeam.processors.base import Processor
from jaxbeam.text.steering import phrases, promises
from jaxbeam.text.steering.automata import Automaton
from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.openings import Opening
from jaxbeam.text.steering.vocabulary import Vocabulary


def processor(
    vocabulary: Vocabulary, settings: Constraints, openings: Sequence[Opening]
) -> Processor:
    """Returns the processor that holds each output to the choices that fit the other settings."""
    openings = [x._replace(in_word=False) for x in openings]
    distinct = {x: place for place, x in enumerate(dict.fromkeys(openings))}
    catalogue = _catalogue(vocabulary, settings, tuple(distinct))
    rows = np.array([distinct[x] for x in openings], np.intp)
    return catalogue.replace(root=catalogue.root[rows], root_stop=catalogue.root_stop[rows])


@functools.lru_cache(maxsize=8)
def _catalogue(
    vocabulary: Vocabulary, settings: Constraints, openings: tuple[Opening, ...]
) -> processors.Catalogue:
    texts = _fitting(vocabulary, settings)
    sets = [opening.spell(vocabulary, "choices", texts) for opening in openings]
    return processors.choices(sets, per_example=True)


def _fitting(vocabulary: Vocabulary, settings: Constraints) -> list[str]:
    def accepts(automaton: Automaton, text: str) -> bool:
        return automaton.accepting[automaton.after(automaton.start, text.encode())]

    texts = [text for text in settings.choices or () if text.startswith(settings.forced)]
    if settings.suppress:
        allowed = promises.of_text(vocabulary, settings)[-1]
        texts = [text for text in texts if accepts(allowed, text)]
    for stop in settings.stop or ():  # It would cut a choice short, unless it is at its end.
        texts = [text for text in texts if stop not in text[len(settings.forced) : -1]]
    for whole in (True, False):
        needed = [
            phrases.requirement(vocabulary, x, whole).automaton for x in settings.require or ()
        ]
        if fitting := [text for text in texts if all(accepts(x, text) for x in needed)]:
            return fitting
    raise promises.no_output(settings)
