"""Turns what is asked of an output's text into the keywords and processors of a search.

Each setting becomes an automaton over bytes. Their product, run over the bytes of every token,
gives a table that the compiled loop follows. So a promise holds however the model spells its text.
"""

from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.steered import Steered, steer
from jaxbeam.text.steering.vocabulary import Vocabulary

__all__ = ["Constraints", "Steered", "Vocabulary", "steer"]
