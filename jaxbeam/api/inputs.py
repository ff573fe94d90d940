"""Reads a caller's prompts and sources, and checks them against the model."""

from typing import Any

import jax
import numpy as np

from jaxbeam.core import checks
from jaxbeam.core.arrays import array_module
from jaxbeam.core.model import Tokens, Traits


def read_tokens(name: str, sequences: Any, mask: Any) -> Tokens:
    """Reads lists of ids, or an array [B, P] with an optional mask, and pads on the right."""
    if not hasattr(sequences, "shape"):
        if mask is not None:
            raise ValueError(f"{name}_mask goes with an array. Lists of ids need no mask.")
        table = checks.id_table(name, sequences)
        return Tokens(table.clip(min=0), np.array(list(map(len, sequences)), np.int32))  # type: ignore[arg-type]
    if sequences.ndim != 2:
        raise ValueError(f"{name} must have shape [batch, length], got {sequences.shape}.")
    if mask is None:
        lengths = np.full(len(sequences), sequences.shape[1], np.int32)
        return Tokens(checks.integers(name, sequences), lengths)  # type: ignore[arg-type]

    sequences, mask = checks.as_array(sequences), checks.as_array(mask)
    if mask.shape != sequences.shape or mask.dtype.kind not in "biu":
        raise ValueError(
            f"{name}_mask must be boolean with shape {sequences.shape}, got "
            f"{mask.dtype}{list(mask.shape)}."
        )
    real = mask.astype(bool)
    ids = checks.padding_last(array_module(sequences, real).where(real, sequences, 0), real)
    return Tokens(checks.integers(name, ids), real.astype(np.int32).sum(1, dtype=np.int32))


def read_inputs(
    traits: Traits, prompt: Any, prompt_mask: Any, source: Any, source_mask: Any, new_tokens: Any
) -> tuple[Tokens, Any]:
    """Returns the decoder's prompt and the source, if `new_tokens` ([] or [B]) fit after them."""
    if source is None and prompt_mask is None and _is_features(prompt, traits):
        batch = len(jax.tree.leaves(prompt)[0])
        prompt, source = np.full((batch, 1), traits.start_id, np.int32), prompt
    given = _not_empty("prompt", read_tokens("prompt", prompt, prompt_mask))
    batch = len(given.ids)
    if source is None and source_mask is not None:
        raise ValueError("source_mask needs a source. The prompt's mask is prompt_mask.")
    if source is None and traits.start_id is not None:
        start: Any = np.full((batch, 1), traits.start_id, np.int32), np.ones(batch, np.int32)
        own, source = Tokens(*start), _checked_source("prompt", given, traits)
    else:
        checks.ids_below("prompt", given.ids, traits.vocab_size)
        own, source = given, _read_source(source, source_mask, traits, batch)
    _check_context(traits, own, new_tokens)
    return own, source


def is_id_lists(source: Any) -> bool:
    """Says whether `source` is a list of id sequences, as opposed to any other pytree."""
    return (
        isinstance(source, list)
        and all(
            isinstance(row, list | tuple) or (np.ndim(row) == 1 and row.dtype.kind in "iu")
            for row in source
        )
        and all(np.ndim(row[0]) == 0 for row in source if len(row))
    )


def _is_features(prompt: Any, traits: Traits) -> bool:
    """Says whether an encoder-decoder's `prompt` is a source other than ids."""
    if traits.start_id is None or traits.source_vocab_size is not None:
        return False
    if hasattr(prompt, "shape"):
        return prompt.ndim > 2 or (prompt.ndim == 2 and prompt.dtype.kind not in "iu")
    return isinstance(prompt, dict) and bool(prompt)


def _read_source(source: Any, mask: Any, traits: Traits, batch: int) -> Any:
    if source is None:
        return None
    if not traits.takes_source:
        raise ValueError(
            "This model takes no source. An adapter takes one if it has an encoder or its call "
            "names `source`; from_function and Traits, if given takes_source=True."
        )
    is_id_array = getattr(source, "ndim", 0) == 2 and source.dtype.kind in "iu"
    if is_id_lists(source) or mask is not None or (is_id_array and traits.start_id is not None):
        tokens = _not_empty("source", read_tokens("source", source, mask))
        source = _checked_source("source", tokens, traits)
    for path, leaf in jax.tree.leaves_with_path(source):
        if getattr(leaf, "shape", ())[:1] != (batch,):
            name = "" if isinstance(source, Tokens) else jax.tree_util.keystr(path)
            raise ValueError(
                f"source{name} must be an array with a row for each of the {batch} prompts, got "
                f"{getattr(leaf, 'shape', type(leaf).__name__)}."
            )
    return source


def _not_empty(name: str, tokens: Tokens) -> Tokens:
    lengths = checks.known(tokens.lengths)
    if not tokens.ids.size or (lengths is not None and not lengths.all()):
        which = "" if lengths is None or not len(lengths) else f"[{lengths.argmin()}]"
        raise ValueError(f"{name}{which} is empty. Give at least one token, such as a start token.")
    return tokens


def _checked_source(name: str, source: Tokens, traits: Traits) -> Tokens:
    checks.ids_below(name, source.ids, traits.source_vocab_size)
    lengths = checks.known(source.lengths)
    longest = source.ids.shape[1] if lengths is None else lengths.max()
    if traits.max_source_length is not None and longest > traits.max_source_length:
        which = "" if lengths is None else f"[{lengths.argmax()}]"
        raise ValueError(
            f"{name}{which} has {longest} tokens, but the model's encoder takes at most "
            f"{traits.max_source_length}. Shorten or split it."
        )
    if not traits.masks_source and (lengths is None or lengths.min() < source.ids.shape[1]):
        raise ValueError(
            "The sources may differ in length, but the model cannot ignore their padding. Let "
            "its decoder take source_mask, or the source itself."
        )
    return source


def _check_context(traits: Traits, prompt: Tokens, new_tokens: Any) -> None:
    if traits.max_length is None:
        return
    lengths = checks.known(prompt.lengths)
    needed = np.max(np.int64(prompt.ids.shape[1] if lengths is None else lengths) + new_tokens)
    if needed > traits.max_length:
        raise ValueError(
            f"prompt and max_new_tokens need {needed} positions, but the model's context holds "
            f"{traits.max_length}. Shorten the prompt or lower max_new_tokens."
        )
