"""Regular expressions and JSON schemas as token automata, compiled by outlines-core."""

import collections
import functools
from typing import Any

import numpy as np

from jaxbeam import processors
from jaxbeam.text.tokenizer import Tokenizer

_MOST_ENTRIES = 2**28


@functools.lru_cache(maxsize=4)
def constraint(
    tokenizer: Tokenizer, regex: str | None, json_schema: str | None
) -> processors.Processor:
    """Returns the processor that holds outputs to one of the two."""
    try:
        import outlines_core
    except ImportError:
        raise ValueError(
            'regex and json_schema need outlines-core: install jaxbeam\'s extra "patterns".'
        ) from None
    if regex is None:
        regex = outlines_core.json_schema.build_regex_from_schema(json_schema)
    if tokenizer.decode(tokenizer.encode("a", special_tokens=False), continuing=True) != "a":
        regex = f" ?(?:{regex})"  # This tokenizer starts a text with a space.

    spellings: dict[Any, list[int]] = collections.defaultdict(list)
    for token in tokenizer.vocabulary.values():
        # Special tokens have no text, and part of a character has none of its own.
        if (text := tokenizer.decode([token], continuing=True)) and "\ufffd" not in text:
            spellings[text].append(token)
    end = max(tokenizer.vocabulary.values()) + 1
    index = outlines_core.Index(regex, outlines_core.Vocabulary(end, spellings))

    edges, final = index.get_transitions(), index.get_final_states()
    states = {
        index.get_initial_state(),
        *final,
        *edges,
        *(s for row in edges.values() for s in row.values()),
    }
    if len(states) * end > _MOST_ENTRIES:
        raise ValueError(
            f"The pattern has {len(states)} states, too many for this vocabulary. Simplify it."
        )
    number = {state: row for row, state in enumerate(sorted(states))}
    table = np.full((len(states), end + 1), -1, np.int32)
    for state, row in edges.items():
        table[number[state], list(row)] = [number[following] for following in row.values()]
    accepting = np.isin(sorted(states), list(final))
    return processors.automaton(table[:, :end], accepting, start=number[index.get_initial_state()])
