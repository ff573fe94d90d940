"""Has a module that decodes one token per call read many, with the results of those calls.

If its state is keys, values and counters, the calls for all tokens run side by side under `vmap`,
and meet only in attention. Otherwise they run in turn.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache.kv_cache import Claim, KVCache
from jaxbeam.core.arrays import arange, varying_like
from jaxbeam.flax.state import ModuleCache

Step = Callable[[Array, Array, Any, Any], tuple[Array, Any]]
"""Maps tokens or their embeddings [rows, t, ...], positions, inputs and the module's own cache to
logits [rows, t, V] and its new cache."""

_TOKENS = "jaxbeam_tokens"  # The name of the axis of `vmap`.


def extend(step: Step, tokens: Array, cache: ModuleCache) -> tuple[Array, ModuleCache]:
    """Reads `tokens` [rows, t], and returns the logits after each. Examples may be anywhere."""
    if tokens.shape[1] == 1:
        return _by_example(functools.partial(_call, step), tokens, cache)
    if at_once := _one_pass(cache):
        return _by_example(functools.partial(at_once, step), tokens, cache)

    def read(cache: ModuleCache, token: Array) -> tuple[ModuleCache, Array]:
        logits, cache = extend(step, token[:, None], cache)
        return cache, logits[:, 0]

    cache, logits = lax.scan(read, varying_like(cache, (tokens, cache)), tokens.T)
    return logits.swapaxes(0, 1), cache


def prefill(step: Step, prompt: Array, lengths: Array, cache: ModuleCache, chunk: int) -> Any:
    """Returns the cache after the first `lengths` [B] of `prompt` [B, P, ...].

    All examples start from the same position. The module can take `chunk` tokens per call.
    """
    if not (at_once := _one_pass(cache)):
        return _in_turn(step, prompt, lengths, cache, chunk)
    # Padding stays at the last real position, since a table of positions may end there.
    offsets = jnp.minimum(arange(prompt.shape[1]), jnp.maximum(lengths.max() - 1, 0))
    return _moved(at_once(step, prompt, cache, offsets)[1], lengths - prompt.shape[1])


def _one_pass(cache: ModuleCache) -> Callable[..., tuple[Array, ModuleCache]] | None:
    """Returns the function that reads several tokens at once, if there is one."""
    if not cache.is_foreseeable:
        return None
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return _side_by_side
    # In `shard_map`, JAX cannot gather along an axis of `vmap`. Beam-aware layers do not need to.
    return None if cache.has_counter or cache.has_stand_in else _call


def _call(
    step: Step, tokens: Array, cache: ModuleCache, offsets: Array | None = None
) -> tuple[Array, ModuleCache]:
    offsets = arange(tokens.shape[1]) if offsets is None else offsets
    positions = cache.positions[:, None] + offsets[None]
    logits, own = step(tokens, positions, cache.inputs.value, cache.opened())
    return logits, cache.updated(own, tokens.shape[1])


def _by_example(
    read: Callable[[Array, ModuleCache], tuple[Array, ModuleCache]],
    tokens: Array,
    cache: ModuleCache,
) -> tuple[Array, ModuleCache]:
    """Calls `read` for each example apart: a module may take one row's position for all rows'."""
    if cache.groups == 1:
        return read(tokens, cache)
    (leaves, form), axes = jax.tree.flatten((tokens, cache)), [0, *cache.leaf_axes()]

    def split(x: Array, axis: int | None) -> Array:
        if axis is None:
            return x
        rows = x.shape[axis] // cache.groups
        return x.reshape(*x.shape[:axis], cache.groups, rows, *x.shape[axis + 1 :])

    def join(x: Array, axis: int | None) -> Array:
        return x if axis is None else lax.collapse(x, axis, axis + 2)

    def alone(leaves: list[Array]) -> list[Array]:
        return jax.tree.leaves(read(*jax.tree.unflatten(form, leaves)))

    outputs = jax.vmap(alone, (axes,), axes)(list(map(split, leaves, axes)))
    logits, new = jax.tree.unflatten(form, list(map(join, outputs, axes)))
    return logits, new.replace(inputs=cache.inputs)


def _moved(cache: ModuleCache, steps: Array) -> ModuleCache:
    """Moves every counter and length by `steps`, [] or [B]. Keys past a new length are dropped."""

    def move(part: Any, axis: int | None, increment: int | None) -> Any:
        def add(x: Array) -> Array:
            shape = [-1 if i == axis else 1 for i in range(x.ndim)]
            return x + (increment or 0) * steps.reshape(shape).astype(x.dtype)

        if isinstance(part, KVCache) and increment:
            lengths = add(part.lengths)
            return part.truncate(lengths) if steps.ndim else part.replace(lengths=lengths)
        return jax.tree.map(add, part) if increment else part

    parts = list(map(move, cache.parts, cache.part_axes(), cache.increments))
    return cache.with_parts(parts).replace(positions=cache.positions + steps)


def _side_by_side(
    step: Step, tokens: Array, cache: ModuleCache, offsets: Array | None = None
) -> tuple[Array, ModuleCache]:
    count = tokens.shape[1]
    written = [i for i, x in enumerate(cache.parts) if type(x) is KVCache and cache.increments[i]]

    def read(token: Array, offset: Array) -> tuple[Array, list[KVCache]]:
        own = _moved(cache, offset)
        parts = [_OfOneToken(**vars(x)) if i in written else x for i, x in enumerate(own.parts)]
        logits, own = _call(step, token[:, None], own.with_parts(parts))
        return logits[:, 0], [own.parts[i].of_all_tokens() for i in written]

    offsets = arange(count) if offsets is None else offsets
    logits, filled = jax.vmap(read, (1, 0), (1, None), axis_name=_TOKENS)(tokens, offsets)
    cache = _moved(cache, jnp.int32(count))
    parts = cache.parts
    for index, node in zip(written, filled, strict=True):
        parts[index] = node.replace(lengths=parts[index].lengths)
    return logits, cache.with_parts(parts)


class _TokenClaim(Claim):
    whole: Claim


class _OfOneToken(KVCache):
    """A `KVCache` as one token under `vmap` sees it. It stores and attends for all at once."""

    def of_all_tokens(self) -> KVCache:
        return KVCache(**vars(self)).replace(lengths=_gathered(self.lengths[None], 0)[0])

    def claim(self, steps: int) -> tuple[Claim, Self]:
        whole, cache = self.of_all_tokens().claim(lax.axis_size(_TOKENS))
        slots = _own(whole.slots.reshape(*self.owned.shape[:2], -1), 2)[..., 0]
        seen = _own(whole.positions, 1), _own(whole.distances, 1), _own(whole.visible, 3)
        claim = _TokenClaim(slots, *seen, whole)
        return claim, self.replace(**vars(cache) | {"lengths": self.lengths + steps})

    def attend(self, claim: Any, *inputs: Array, bias: Any = None, **options: Any) -> Any:
        if bias is not None:
            bias = _gathered(bias.reshape((1,) * (5 - bias.ndim) + bias.shape), 3)
        every = (_gathered(x, 1) for x in inputs)
        output, cache = super().attend(claim.whole, *every, bias=bias, **options)
        return _own(output, 1), cache


def _gathered(x: Array, axis: int) -> Array:
    return lax.all_gather(x, _TOKENS, axis=axis, tiled=True)


def _own(x: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, lax.axis_index(_TOKENS), 1, axis)


def _in_turn(step: Step, prompt: Array, lengths: Array, cache: ModuleCache, chunk: int) -> Any:
    """Reads all prompts in lockstep, and keeps each example's state from where its prompt ends."""
    form, axes = jax.tree.structure(cache), cache.leaf_axes()

    def keep(ended: Array, running: ModuleCache, kept: ModuleCache) -> ModuleCache:
        def choose(axis: int | None, new: Array, old: Array) -> Array:
            if axis is None:
                return new
            return jnp.where(ended.reshape(-1, *(1,) * (new.ndim - axis - 1)), new, old)

        return jax.tree.unflatten(form, map(choose, axes, *map(jax.tree.leaves, (running, kept))))

    def read(size: int, start: Array, carry: Any) -> Any:
        running, kept = carry
        _, running = _call(step, lax.dynamic_slice_in_dim(prompt, start, size, 1), running)
        ended = lengths == start + size
        return running, lax.cond(ended.any(), keep, lambda *x: x[2], ended, running, kept)

    def one_by_one(size: int, start: Array, carry: Any) -> Any:
        def token(carry: Any, index: Array) -> Any:
            reader = functools.partial(read, 1, index)
            return lax.cond(index < lengths.max(), reader, lambda x: x, carry), None

        return lax.scan(token, carry, start + arange(size))[0]

    def piece(carry: Any, start: Array) -> Any:
        is_cut = ((start < lengths) & (lengths < start + chunk)).any() | (lengths <= start).all()
        ways = (functools.partial(way, chunk, start) for way in (one_by_one, read))
        return lax.cond(is_cut, *ways, carry), None

    carry, width = varying_like((cache, cache), (prompt, lengths, cache)), prompt.shape[1]
    if not 1 < chunk < width:
        return one_by_one(width, jnp.int32(0), carry)[1]
    return lax.scan(piece, carry, arange(-(-width // chunk)) * chunk)[0][1]
