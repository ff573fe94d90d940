"""Where words begin and end."""

import re

import numpy as np

_NO_SPACES = (
    "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
)
_SPACED_WORD = re.compile(rf"[^\W_{_NO_SPACES}]")
_BEFORE_WORD = re.compile(rf"""(^|[\s(\[{{“‘{_NO_SPACES}]|(^|[\s:=(\[{{])["'])\Z""")

LETTERS = np.zeros(256, bool)
"""The first bytes of digits and of Latin, Greek, Cyrillic and Armenian letters. In other scripts
words are not set apart, or take particles, so a phrase may begin and end anywhere."""
LETTERS[[*b"0123456789", *range(65, 91), *range(97, 123), *range(0xC3, 0xD6), 0xE1]] = True


def is_letter(character: str) -> bool:
    """Says whether `character`, which may be "", is one that a whole word cannot touch."""
    is_listed = character < "\u0580" or "\u1e00" <= character < "\u2000"
    return character.isalnum() and is_listed


def takes_space(text: str) -> bool:
    """Says whether `text` begins with a word of a script that puts spaces between words."""
    return bool(_SPACED_WORD.match(text))


def needs_space(before: str) -> bool:
    """Says whether a word that follows `before` is set apart from it."""
    return not _BEFORE_WORD.search(before)
