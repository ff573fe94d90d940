"""From a hypothesis's tokens to its text."""

import codecs
import functools
import re
from collections.abc import Callable, Sequence

from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.vocabulary import UNKNOWN, Vocabulary

Decode = Callable[[Sequence[int]], str]

# transformers' clean-up takes the space out of " .", " n't", " 've" and the like.
_MAY_BE_CLEANED = re.compile(r"(?: n'?| '[vr]?| )+\Z")


def settled_plainly(vocabulary: Vocabulary, tokens: Sequence[int], plain: Decode) -> str:
    """Returns the start of transformers' own text that no later token can change."""
    end = len(tokens)
    # A run of single bytes is decoded as one, and one bad byte spoils all of it.
    while end and (vocabulary.is_fallback(x := tokens[end - 1]) or vocabulary.is_control(x)):
        end -= 1
    text = plain(tokens[:end]).rstrip("\ufffd")
    return (
        _MAY_BE_CLEANED.sub("", text) if vocabulary.tokenizer.clean_up_tokenization_spaces else text
    )


class Reader:
    """Reads outputs as the bytes that the automata saw."""

    def __init__(self, vocabulary: Vocabulary, settings: Constraints) -> None:
        self._vocabulary, self.settings = vocabulary, settings

    def text(self, tokens: Sequence[int], hidden: int, drops_space: bool, final: bool) -> str:
        """Returns the text or, unless the tokens are `final`, the part of it that is certain.

        It leaves out the first `hidden` bytes, a space after them if it `drops_space`, and all
        that follows a stop string.
        """
        settings, data = self.settings, self._vocabulary.read(tokens)[hidden:]
        if drops_space:
            data = data.removeprefix(b" ")
        elif settings.choices and data.startswith(b" "):
            # A choice comes back as it was given, without the space that joined it to the prompt.
            if self._spaced_choices and not final:
                return ""
            data = data if data in self._spaced_choices else data[1:]
        free = len(settings.forced.encode())
        stops = [(data.find(x, free), len(x)) for x in map(str.encode, settings.stop or ())]
        data = data[: min((at + size for at, size in stops if at >= 0), default=None)]
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final)
        return text.replace(UNKNOWN, str(self._vocabulary.tokenizer.unk_token))

    @functools.cached_property
    def _spaced_choices(self) -> set[bytes]:
        return {text.encode() for text in self.settings.choices or () if text.startswith(" ")}
