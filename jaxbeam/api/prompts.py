"""Turns a caller's prompts into a `Request`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.api.compilation import with_automatic_axes
from jaxbeam.core import checks
from jaxbeam.core.arrays import arange
from jaxbeam.core.model import Prompt, Traits
from jaxbeam.core.result import Result
from jaxbeam.search.state import Request


def as_prompt(name: str, sequences: Any, mask: Any) -> Prompt:
    """Reads lists of ids, or an array [B, P] with an optional mask, and pads on the right."""
    if not hasattr(sequences, "shape"):
        if mask is not None:
            raise ValueError(f"{name}_mask goes with an array. Lists of ids need no mask.")
        table = checks.id_table(name, sequences)
        return Prompt(table.clip(min=0), np.array(list(map(len, sequences)), np.int32))  # type: ignore[arg-type]
    if sequences.ndim != 2:
        raise ValueError(f"{name} must have shape [batch, length], got {sequences.shape}.")
    if mask is None:
        lengths = np.full(len(sequences), sequences.shape[1], np.int32)
        return Prompt(checks.integers(name, sequences), lengths)  # type: ignore[arg-type]

    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if mask.shape != sequences.shape or mask.dtype.kind not in "biu":
        raise ValueError(
            f"{name}_mask must be boolean with shape {sequences.shape}, got "
            f"{mask.dtype}{list(mask.shape)}."
        )
    # Arrays that are on the host stay there, where they can be checked even inside `jit`.
    real = mask.astype(bool)
    if isinstance(sequences, jax.Array) or isinstance(mask, jax.Array):
        tokens: Any = lax.sort_key_val(~real, jnp.where(real, sequences, 0))[1]
    else:
        order = np.argsort(~real, axis=1, kind="stable")
        tokens = np.take_along_axis(np.where(real, sequences, 0), order, axis=1)
    return Prompt(checks.integers(name, tokens), real.astype(np.int32).sum(1, dtype=np.int32))


def bucket(length: int) -> int:
    """Rounds a length up to one of few sizes, so that similar prompts share a program."""
    unit = max(16, 1 << max(0, length.bit_length() - 3))
    return -(-length // unit) * unit


def as_request(
    traits: Traits, prompt: Any, mask: Any, new_tokens: Any, prng_key: Any = None
) -> Request:
    """Checks that the prompts, and `new_tokens` ([] or [B]) after them, suit the model."""
    given = as_prompt("prompt", prompt, mask)
    batch, size = given.tokens.shape
    lengths = checks.known(given.lengths)
    if not batch or not size or (lengths is not None and not lengths.all()):
        which = "" if lengths is None or not batch else f"[{lengths.argmin()}]"
        raise ValueError(f"prompt{which} is empty. Give at least one token, such as a start token.")
    checks.ids_below("prompt", given.tokens, traits.input_vocab_size)
    if traits.rebatchable and not hasattr(prompt, "shape"):
        given = given.replace(tokens=np.pad(given.tokens, [(0, 0), (0, bucket(size) - size)]))

    own, source = given, None
    if traits.start_id is not None:
        if not traits.masks_source and (lengths is None or lengths.min() < size):
            raise ValueError(
                "The sources may differ in length, but the model cannot ignore their padding. Let "
                "its decoder take source_mask, or the source itself."
            )
        start: Any = np.full((batch, 1), traits.start_id, np.int32), np.ones(batch, np.int32)
        own, source = Prompt(*start), given
    _check_context(traits, own, new_tokens)
    key = None if prng_key is None else example_keys(as_key(prng_key, batch), given)
    return Request(own, source, np.arange(batch, dtype=np.int32), key)  # type: ignore[arg-type]


def fit_attention(result: Result, traits: Traits, prompt: Any) -> Result:
    """Gives attention one column per column of the caller's source, whatever it was padded to."""
    if not traits.rebatchable or "attention" not in result.extras:
        return result
    width = prompt.shape[1] if hasattr(prompt, "shape") else max(map(len, prompt))
    attention = result.extras["attention"]
    widths = [(0, 0, 0)] * 3 + [(0, width - attention.shape[-1], 0)]
    return result.replace(
        extras=result.extras | {"attention": lax.pad(attention, np.float32(0), widths)},
        live=result.live and fit_attention(result.live, traits, prompt),
    )


def _check_context(traits: Traits, prompt: Prompt, new_tokens: Any) -> None:
    if traits.max_length is None:
        return
    lengths = checks.known(prompt.lengths)
    needed = np.max((prompt.tokens.shape[1] if lengths is None else lengths) + new_tokens)
    if needed > traits.max_length:
        raise ValueError(
            f"prompt and max_new_tokens need {needed} positions, but the model's context holds "
            f"{traits.max_length}. Shorten the prompt or lower max_new_tokens."
        )


def as_key(key: Any, batch: int) -> Array:
    """Returns a typed key, or one per example."""
    if getattr(key, "dtype", None) == np.uint32:
        key = jax.random.wrap_key_data(key)
    is_key = hasattr(key, "dtype") and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not is_key or key.shape not in ((), (batch,)):
        raise TypeError("prng_key must be a key, such as jax.random.key(0), or one per example.")
    return key


@jax.jit
def example_keys(key: Array, prompt: Prompt) -> Array:
    """Derives each example's key from its prompt, so that its place in a batch does not matter.

    Equal prompts are numbered, and so still get different draws.
    """
    return (
        key
        if key.ndim
        else with_automatic_axes(_derive_keys, key, prompt, batch_like=prompt.tokens)
    )


def _derive_keys(key: Array, prompt: Prompt) -> Array:
    mixed = prompt.tokens.astype(jnp.uint32) * np.uint32(0x9E3779B1)
    mixed += (arange(mixed.shape[1], 2).astype(jnp.uint32) + 1) * np.uint32(0x85EBCA77)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x2C1B3C6D)
    digest = jnp.where(prompt.mask, mixed ^ (mixed >> 13), 0).sum(1, dtype=jnp.uint32)
    ranks = arange(len(digest))
    ordered, order = lax.sort_key_val(digest, ranks)
    first_equal = lax.cummax(jnp.where(ordered == jnp.roll(ordered, 1), 0, ranks))
    _, copy = lax.sort_key_val(order, ranks - first_equal)
    return jax.vmap(lambda a, b: jax.random.fold_in(jax.random.fold_in(key, a), b))(digest, copy)
