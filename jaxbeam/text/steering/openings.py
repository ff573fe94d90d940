"""How an output joins its prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxbeam.text.steering import words
from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.vocabulary import Vocabulary

_TOKENS_READ = 8  # enough for a prompt's last two characters


class Opening(NamedTuple):
    """What the end of a prompt means for the first bytes of an output.

    Attributes:
        healed: The bytes of a token that was taken off the prompt, for the output to write again.
        in_word: The prompt ends in a letter.
        needs_space: A word that follows takes a space first.
        drops_space: The output is a new text, and a first space is no part of it.
    """

    healed: bytes = b""
    in_word: bool = False
    needs_space: bool = False
    drops_space: bool = False

    def spell(self, vocabulary: Vocabulary, name: str, texts: Sequence[str]) -> list[list[int]]:
        """Returns the tokens of outputs that start with `texts`."""

        def spaced(text: str) -> bytes:
            if self.drops_space:
                has_space = vocabulary.adds_space or words.takes_space(text) or text[:1] == " "
            else:
                has_space = self.needs_space and text[:1].isalnum()
            return self.healed + b" " * (has_space and text != "") + text.encode()

        spellings = vocabulary.spell(name, list(map(spaced, texts)))
        if not (self.healed and self.needs_space):
            return spellings
        # A text finishes the healed token's word if the tokenizer would join the two.
        joined = vocabulary.spell(name, [self.healed + text.encode() for text in texts])
        return [
            apart if vocabulary.read(together[:1]) == self.healed else together
            for apart, together in zip(spellings, joined, strict=True)
        ]


def opening(
    vocabulary: Vocabulary, settings: Constraints, prompt: Sequence[int], continues_prompt: bool
) -> Opening:
    """Returns the opening after `prompt`. If it has healed bytes, the last token is to be cut."""
    if not continues_prompt:
        if settings.heal_prompt:
            raise ValueError(
                "heal_prompt needs an output that carries on its prompt, as a language model's "
                "does outside a chat."
            )
        return Opening(drops_space=vocabulary.opens_with_space)
    last = vocabulary.pieces[prompt[-1]] if prompt else None
    if not last:  # After only control tokens, a text begins.
        return Opening(drops_space=vocabulary.adds_space and not vocabulary.read(prompt))
    end = vocabulary.read(prompt[-_TOKENS_READ:]).decode(errors="ignore")
    # Tokenizers give a space to the word after it, so a model has seldom seen one end a token.
    shapes_start = settings.given("choices", "forced_prefix", "regex", "json_schema", "require")
    heals = settings.heal_prompt or (shapes_start and last.endswith(b" "))
    healed = last if heals and len(prompt) > 1 else b""
    return Opening(healed, words.is_letter(end[-1:]), words.needs_space(end))
