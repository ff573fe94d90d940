"""Between text and token ids, with transformers' tokenizer and chat template."""

import copy
import functools
import itertools
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

from jaxbeam.models.checkpoint import Checkpoint, CheckpointError
from jaxbeam.text import languages, library

Messages = Sequence[dict[str, Any]]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# transformers' clean-up takes the space out of " .", " n't", " 've" and the like.
_MAY_BE_CLEANED = re.compile(r" [ n'vr]*\Z")


class Tokenizer:
    """A checkpoint's tokenizer. It never truncates or pads.

    Attributes:
        inner: transformers' own object.
        language_ids: The token of each language, for a translation model that has several.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name, self.inner = checkpoint.name, _load(checkpoint)
        inner = self.inner
        self.language_ids = languages.ids_of(inner)
        added = [token for token, x in inner.added_tokens_decoder.items() if x.special]
        self._control = {*added, *inner.all_special_ids, *self.language_ids.values()}
        # A model may have more ids. Only the tokenizers that are written in Rust pass over them.
        self._size = math.inf if inner.is_fast else len(inner)
        # Where every text can be spelled, the unknown token is often another name for EOS.
        is_alias = inner.unk_token_id in (
            inner.eos_token_id,
            inner.bos_token_id,
            inner.pad_token_id,
        )
        self._unknown = None if is_alias else inner.unk_token_id

        self._anchor, framed = self.encode("a", False), self.encode("a")
        self._anchor_text, size = self._spell(self._anchor), len(self._anchor)
        start = next(i for i in range(len(framed) + 1) if framed[i : i + size] == self._anchor)
        self.frame = framed[:start], framed[start + size :]
        """The tokens that go before and after a text."""
        # It tells of the clean-ups that it skips.
        with library.quiet("transformers.tokenization_utils_tokenizers"):
            spaced = self.encode("a .", False)
            self._cleans_up = inner.decode(spaced) != self._spell(spaced)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Returns transformers' ids of `text`, by default with the model's start or end token."""
        return self.inner.encode(text, add_special_tokens=special_tokens, verbose=False)

    def read(
        self, text: str, special_tokens: bool, name: str, is_output: bool = False
    ) -> list[int]:
        """Returns the ids of a user's text, in which only `special_tokens` finds control tokens."""
        check_unicode(text, name)
        # Marian spells its two languages differently.
        key = "text_target" if is_output and hasattr(self.inner, "spm_target") else "text"
        given = {key: text, "add_special_tokens": False, "verbose": False}
        ids = self.inner(**given)["input_ids"]
        found = self._control.intersection(ids)
        if self._unknown in found and self.inner.unk_token not in text:
            found.remove(self._unknown)
        if found and not special_tokens:
            split = self._splitter(**given, split_special_tokens=True)["input_ids"]
            ids = list(itertools.chain.from_iterable(map(self._as_text, split)))
        if self._unknown in ids and (lost := list(filter(self._lacks, dict.fromkeys(text)))):
            warnings.warn(
                f"{name} has {' '.join(map(repr, lost))}, which the model can only read as "
                f"{self.inner.unk_token}.",
                stacklevel=2,
            )
        return ids

    def chat(self, messages: Messages, tools: Any, special_tokens: bool, name: str) -> list[int]:
        """Returns the prompt that asks the model to answer, or to go on with its own last turn."""
        import jinja2

        if not self.inner.chat_template:
            raise CheckpointError(f"Checkpoint {self._name!r} has no chat template; turn chat off.")
        for message in messages:
            check_unicode(str(message.get("content")), name)
        goes_on = messages[-1]["role"] == "assistant"
        render = functools.partial(
            self.inner.apply_chat_template,
            list(messages),
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
        )
        try:
            if tools and render(tools=tools, tokenize=False) == render(tokenize=False):
                raise ValueError(f"The chat template of {self._name!r} has no place for tools.")
            return render(
                tools=tools or None,
                sanitize_control_tokens=not special_tokens,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise CheckpointError(f"{name} failed in the chat template: {error}") from None

    def decode(
        self,
        ids: Sequence[int],
        continuing: bool = False,
        special_tokens: bool = False,
        is_whole: bool = True,
    ) -> str:
        """Returns the text of `ids`. An unknown token leaves its name as a mark.

        Args:
            ids: The tokens.
            continuing: Keep a leading space, which some tokenizers drop.
            special_tokens: Keep the names of control tokens.
            is_whole: If not, leave out the end that later tokens might change.
        """
        kept = [x for x in ids if special_tokens or x == self._unknown or x not in self._control]
        kept = [x for x in kept if x < self._size or x in self._control]
        # A run of byte tokens is decoded as a whole, and one stray byte spoils all of it.
        while not is_whole and kept and _BYTE_TOKEN.fullmatch(self._name_of(kept[-1])):
            kept.pop()
        text = self._spell(self._anchor + kept if continuing else kept)
        text = text.removeprefix(self._anchor_text) if continuing else text
        if not is_whole:
            text = text.rstrip("\ufffd")  # Perhaps the start of a character.
            text = _MAY_BE_CLEANED.sub("", text) if self._cleans_up else text
        return self.inner.clean_up_tokenization(text) if self._cleans_up else text

    def label(self, token: int) -> str:
        """Returns one token's text, or a special token's name."""
        return self.decode([token], continuing=True) or self._name_of(token)

    def spells_like(self, other: "Tokenizer", size: int | None) -> bool:
        """Says whether the two have the same tokens, among the first `size`."""
        ours, theirs = self.inner.get_vocab().items(), other.inner.get_vocab().items()
        return all(size is not None and token >= size for _, token in ours ^ theirs)

    def _spell(self, ids: list[int]) -> str:
        return self.inner.decode(ids, clean_up_tokenization_spaces=False)

    def _name_of(self, token: int) -> str:
        return self.inner.convert_ids_to_tokens(int(token)) or str(token)

    def _lacks(self, character: str) -> bool:
        return self._unknown in self.encode(character, False)

    def _as_text(self, token: int) -> list[int]:
        """Spells out a control token that is also a piece of the vocabulary, as T5's are."""
        if token not in self._control or token == self._unknown:
            return [token]
        return self.inner.convert_tokens_to_ids(list(self._name_of(token)))

    @functools.cached_property
    def _splitter(self) -> Any:
        """A copy, because `split_special_tokens` is a switch that other threads would see."""
        return copy.deepcopy(self.inner)


def _load(checkpoint: Checkpoint) -> Any:
    transformers, folder = library.transformers(), str(checkpoint.folder)
    options = {"local_files_only": True, "trust_remote_code": False}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*sacremoses"
            )  # Marian asks for it, but not to encode.
            try:
                inner = transformers.AutoTokenizer.from_pretrained(folder, **options)
            except TypeError:  # The file holds another kind of tokenizer than the family's own.
                inner = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)
    except Exception as error:  # The libraries raise nothing more specific.
        raise CheckpointError(
            f"The tokenizer of {checkpoint.name!r} is missing or damaged ({error})."
        ) from error
    # Without a file, transformers makes a tokenizer that knows no words.
    files = sorted(set(inner.vocab_files_names.values()) - {"tokenizer_config.json"})
    if files and not any(map(checkpoint.has, [*files, "tokenizer.json"])):
        raise CheckpointError(f"Checkpoint {checkpoint.name!r} has no {' or '.join(files)}.")
    return inner


def check_unicode(text: str, name: str) -> None:
    """Refuses half of a surrogate pair, which no library can take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} holds {text[error.start]!r}, which is no character.") from None
