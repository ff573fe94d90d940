"""Gives each example a random key that does not depend on its place in a batch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import array_module, resize
from jaxbeam.core.mesh import with_automatic_axes
from jaxbeam.core.model import Tokens
from jaxbeam.engine.compilation import Compiled, is_transformed
from jaxbeam.engine.sharding import is_local


def as_key(key: Any, batch: int) -> Array:
    """Returns a typed key, or one per example."""
    if getattr(key, "dtype", None) == np.uint32:
        key = jax.random.wrap_key_data(key)
    if not checks.is_key(key) or key.shape not in ((), (batch,)):
        raise TypeError("prng_key must be a key, such as jax.random.key(0), or one per example.")
    return key


def example_keys(key: Array, prompt: Tokens, source: Any) -> Array:
    """Returns the bits of a key for each example, derived from `key` and its inputs.

    Equal examples are numbered, and so still get different draws.
    """
    if key.ndim:
        return jax.random.key_data(key)
    source = jax.tree.map(lambda x: jax.random.key_data(x) if checks.is_key(x) else x, source)
    if is_transformed() or not is_local((key, prompt, source)):
        return _derive(key, prompt, source)
    # On the host, so that only the number of examples can compile anything.
    batch = len(prompt.ids)
    salts = _salts(*jax.tree.map(np.asarray, (prompt, source)))
    padded = (resize(x, max(16, 1 << (batch - 1).bit_length())) for x in salts)
    return np.asarray(_fold_in(key, *padded))[:batch]  # type: ignore[return-value]


@Compiled
def _derive(key: Array, prompt: Tokens, source: Any) -> Array:
    def derive(key: Array, prompt: Tokens, source: Any) -> Array:
        return _fold_in(key, *_salts(prompt, source))

    return with_automatic_axes(derive, key, prompt, source, batch_like=(source, prompt))


@jax.jit
def _fold_in(key: Array, digests: Array, copies: Array) -> Array:
    keys = jax.vmap(lambda a, b: jax.random.fold_in(jax.random.fold_in(key, a), b))(digests, copies)
    return jax.random.key_data(keys)


def _salts(prompt: Tokens, source: Any) -> tuple[Any, Any]:
    """Returns a hash of each example, and how many earlier examples have the same."""
    xp = array_module(prompt.ids)
    # A start token adds nothing, so that giving it is the same as leaving it out.
    digest = _digest(prompt.ids, prompt.lengths, first=0 if source is None else 1)
    if isinstance(source, Tokens):
        digest = digest * np.uint32(31) + _digest(source.ids, source.lengths)
    else:
        for leaf in jax.tree.leaves(source):
            numbers = leaf.reshape(len(leaf), -1)
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            bits = numbers.astype(np.float32).view(np.uint32) if is_float else numbers
            digest = digest * np.uint32(31) + _digest(
                bits, xp.full(len(bits), bits.shape[1], np.int32)
            )
    order = xp.argsort(digest, stable=True)
    ordered = digest[order]
    copies = xp.arange(len(order), dtype=np.int32) - xp.searchsorted(ordered, ordered).astype(
        np.int32
    )
    return digest, copies[xp.argsort(order)]


def _digest(numbers: Any, lengths: Any, first: int = 0) -> Any:
    """Hashes the columns of `numbers` [B, M] from `first` up to `lengths` [B]."""
    xp, columns = array_module(numbers, lengths), np.arange(numbers.shape[1], dtype=np.int32)[None]
    mixed = numbers.astype(np.uint32) * np.uint32(0x9E3779B1)
    mixed += (columns.astype(np.uint32) + 1) * np.uint32(0x85EBCA77)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x2C1B3C6D)
    counts = (columns >= first) & (columns < lengths[:, None])
    return xp.where(counts, mixed ^ (mixed >> 13), 0).sum(1, dtype=np.uint32)
