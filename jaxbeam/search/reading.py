"""Has a model read tokens: its prompts, in whichever way it can, and then one step at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache.tree import Cache
from jaxbeam.core.arrays import as_arrays, while_loop
from jaxbeam.core.model import Model, Output, Tokens
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.search.state import Sizes

# A model that pads on the left has no way to give the logits of its last token alone. Those of up
# to this many tokens cost less than the step that they save.
_CHEAP_LOGITS = 64


class Prefilled(PyTree):
    """A cache of B rows after its prompts.

    Attributes:
        read: [B]. How many tokens of each prompt it holds. The caller feeds it the others.
        in_lockstep: All rows read equally many, so longer prompts have several tokens left.
        output: [B, 1, V]. What follows each prompt, if the model read them whole.
    """

    cache: Cache
    read: Array
    in_lockstep: bool = static()
    output: Output | None = None


def new_cache(model: Model, batch: int, source: Any, sizes: Sizes) -> Cache:
    """Returns the model's cache before any token, with room for the prompts."""
    length = sizes.prompt + sizes.output if model.traits.pads_left else sizes.length
    value = as_arrays(model.init_cache(batch, length, source))
    return Cache.of(value, model.cache_axes(value), batch).reserve(sizes.prompt)


def read_prompts(
    model: Model,
    prompt: Tokens,
    source: Any,
    sizes: Sizes,
    may_predict: bool = False,
    may_loop: bool = True,
) -> Prefilled:
    """Makes a cache, and fills it with each prompt but its last token, as far as the model can.

    With `may_predict`, a model whose prefill also gives the next logits reads the last token too.
    Without `may_loop`, a model that has no prefill reads nothing.
    """
    batch, traits = len(prompt.ids), model.traits
    cache = new_cache(model, batch, source, sizes)
    predicts = may_predict and traits.predicts
    if traits.pads_left:
        predicts &= sizes.prompt > 1 and prompt.ids.size <= _CHEAP_LOGITS
    read = prompt.lengths if predicts else prompt.lengths - 1
    is_empty = sizes.prompt == 1 and not predicts  # A start token alone: nothing to read.
    if is_empty and may_loop:
        return Prefilled(cache, read, in_lockstep=False)
    ids = prompt.ids[:, :-1] if traits.pads_left and not predicts else prompt.ids
    filled = model.prefill(Tokens(ids, read), jax.tree.map(lambda x: x, cache.value))
    if filled is not None and is_empty:  # The call has only shown that the model can do it.
        return Prefilled(cache, read, in_lockstep=False)
    if filled is not None:
        cache = cache.replace(value=as_arrays(filled[1]))
        return Prefilled(cache, read, False, filled[0] if predicts else None)
    if not may_loop:
        return Prefilled(cache, jnp.zeros_like(read), in_lockstep=True)
    shortest = prompt.lengths.min() - 1
    cache = _read_in_lockstep(model, prompt.ids, shortest, cache)
    return Prefilled(cache, jnp.broadcast_to(shortest, (batch,)), in_lockstep=True)


def resume_prompts(model: Model, prompt: Tokens, cache: Cache, shared: Array) -> Prefilled:
    """Does as `read_prompts`, in a cache that holds the first `shared` [B] tokens already."""
    read = prompt.lengths if model.traits.predicts else prompt.lengths - 1
    output, value = model.resume(Tokens(prompt.ids, read), cache.value, jnp.minimum(shared, read))
    return Prefilled(cache.replace(value=as_arrays(value)), read, False, output)


def extend(model: Model, tokens: Array, cache: Cache) -> tuple[Output, Cache]:
    """Calls `model.extend`, and names the fault if the output or the cache has the wrong form."""
    # Described first, and rebuilt, because closures often change the cache's dicts in place.
    before = _describe(cache.value)
    output, value = model.extend(tokens, jax.tree.map(lambda x: x, cache.value))
    if not isinstance(output, Output) or jnp.shape(output.logits)[:-1] != tokens.shape:
        raise ValueError(
            f"extend must return (Output(logits), cache), with logits [rows, t, V] for tokens "
            f"{list(tokens.shape)}; got {jax.tree.map(jnp.shape, output)}."
        )
    value = as_arrays(value)
    after = _describe(value)
    for name in before | after:
        if before.get(name) != after.get(name):
            raise ValueError(
                f"The model changed cache{name} from {before.get(name, 'absent')} to "
                f"{after.get(name, 'absent')}. A step must keep the cache's structure, shapes and "
                "dtypes: allocate it whole before decoding, and update it in place."
            )
    forms: Any = [jax.tree.structure(x) for x in (cache.value, value)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"The model changed the cache's structure from {forms[0]} to {forms[1]}. Return the "
            "same containers that came in."
        )
    return output, cache.replace(value=value)


def _read_in_lockstep(model: Model, ids: Array, length: Array, cache: Cache) -> Cache:
    """Reads the first `length` of `ids` [B, P]: as many per call as it may, then one by one."""

    def read_by(size: int, carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
        def read(carry: tuple[Array, Cache]) -> tuple[Array, Cache]:
            tokens = lax.dynamic_slice_in_dim(ids, carry[0], size, axis=1)
            return carry[0] + size, extend(model, tokens, carry[1])[1]

        return while_loop(lambda carry: carry[0] + size <= length, read, carry, like=(ids, length))

    carry = (jnp.int32(0), cache)
    for size in sorted({model.traits.tokens_per_call, 1}, reverse=True):
        if size < ids.shape[1]:
            carry = read_by(size, carry)
    return carry[1]


def _describe(cache: Any) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(cache)
    return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}
