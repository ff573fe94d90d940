"""The automaton of each setting that says which texts are allowed."""

import functools

from jaxbeam.text.steering import expressions, phrases, regex, schema
from jaxbeam.text.steering.automata import Automaton
from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.vocabulary import Vocabulary


def of_text(vocabulary: Vocabulary, settings: Constraints) -> list[Automaton]:
    """Returns the automata of `regex`, `json_schema` and `suppress`. They allow only UTF-8."""
    if names := settings.given("regex", "json_schema"):
        automaton, literals = _pattern(names[0], getattr(settings, names[0]))
        vocabulary.check_characters(names[0], literals)
    else:
        automaton = _pattern("regex", "(?s).*")[0]
    if not settings.suppress:
        return [automaton]
    vocabulary.spell("suppress", [text.encode() for text in settings.suppress])
    return [automaton, phrases.nowhere(settings.suppress)]


def of_stop(vocabulary: Vocabulary, settings: Constraints) -> Automaton | None:
    """Returns the automaton that accepts where a stop string ends, if there are any."""
    if not settings.stop:
        return None
    texts = [text for text in settings.stop if text not in vocabulary.controls]
    vocabulary.spell("stop", [text.encode() for text in texts])
    return phrases.anywhere(settings.stop)


def no_output(settings: Constraints) -> ValueError:
    """Returns the error for settings that no text can meet."""
    return ValueError(f"No text fits {settings.name}.")


@functools.lru_cache(maxsize=8)
def _pattern(name: str, text: str) -> tuple[Automaton, list[str]]:
    reader = regex.Reader(name) if name == "regex" else schema.Reader()
    return expressions.compiled(reader.read(text)), sorted(reader.literals)
