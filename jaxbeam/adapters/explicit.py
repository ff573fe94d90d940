"""`from_apply`: models that take their cache as an argument, and return the new one."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxbeam.cache.node import PerRow, is_node
from jaxbeam.cache.tree import Cache, probe_axes
from jaxbeam.core.arrays import arange, as_arrays, take
from jaxbeam.core.dataflow import Dataflow
from jaxbeam.core.functions import Mixed, Opaque, as_pytree, is_opaque, probing
from jaxbeam.core.model import Model, Output, Tokens, Traits, padded_source
from jaxbeam.core.pytree import PyTree, static

_TOKENS_PER_PIECE = 16


class Step(PyTree):
    """What `apply` is told of t new tokens in each row.

    Attributes:
        tokens: [rows, t]. Prompts are padded on the left, with zeros.
        positions: [rows, t]. They count each row's real tokens from 0. Padding has position 0.
        index: A scalar: the cache slot of the first of these tokens, the same for all rows.
        mask: [rows, t, length]. The slots that each token may see: the real ones up to its own.
            Padding sees only itself.
        real: [rows, t]. False for padding, which must not change a recurrent state.
        source: What `encode` returned, or else the source itself, with a row for each row; or None.
        source_mask: [rows, S], false for padding, if the source is token ids; otherwise None.
    """

    tokens: Array
    positions: Array
    index: Array
    mask: Array
    real: Array
    source: Any
    source_mask: Array | None


class _Slots(PyTree):
    """The model's own cache, and what is needed to describe the next step to it."""

    own: Cache
    index: Array  # the next slot
    inputs: PerRow  # each row's first real slot [rows], source and source mask
    length: int = static()
    hides_padding: bool = static()


class Applied(Model):
    """A function of weights, a cache and a `Step`."""

    apply: Callable[..., Any]
    make_cache: Callable[..., Any]
    encode: Callable[..., Any] | None
    params: Mixed
    traits: Traits = static()

    def init_cache(self, batch: int, length: int, source: Any) -> _Slots:
        inputs = (jnp.zeros(batch, jnp.int32), *self._read_source(source))
        own = as_arrays(self.make_cache(self.params, batch, length, inputs[1]))
        with probing():
            axes, is_fixed, hides_padding = self._probe(own, length, inputs)
        cache = Cache.of(own, axes, batch).replace(is_fixed=is_fixed)
        return _Slots(cache, jnp.int32(0), PerRow(inputs), length, hides_padding)

    def extend(self, tokens: Array, cache: _Slots) -> tuple[Output, _Slots]:
        step = _step(tokens, cache.index, cache.length, *cache.inputs.value)
        output, own = self._call(cache.own.value, step)
        own = cache.own.replace(value=own)
        return output, cache.replace(own=own, index=cache.index + tokens.shape[1])

    def prefill(self, prompt: Tokens, cache: _Slots) -> tuple[Output | None, _Slots] | None:
        if not (width := prompt.ids.shape[1]):
            return None, cache
        if not cache.hides_padding:
            return None
        first = width - prompt.lengths
        positions = arange(width, 2) - first[:, None]
        tokens = jnp.where(positions >= 0, take(prompt.ids, positions), 0)
        inputs = PerRow((first, *cache.inputs.value[1:]))
        output, cache = self.extend(tokens, cache.replace(inputs=inputs))
        return jax.tree.map(lambda x: x[:, -1:], output), cache

    def cache_axes(self, cache: _Slots) -> Any:
        return None

    def _read_source(self, source: Any) -> tuple[Any, Array | None]:
        """Returns what steps are told of the source, and its mask."""
        mask = None
        if isinstance(source, Tokens):
            source, mask = padded_source(source, self.traits), source.mask
        if self.encode is None:
            return source, mask
        if source is None:
            raise ValueError("This model has an encoder: give the search a source.")
        keywords = {"source_mask": mask} if self.traits.pads_source else {}
        return self.encode(self.params, source, **keywords), mask

    def _call(self, own: Any, step: Step) -> tuple[Output, Any]:
        returned = self.apply(self.params, own, step)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise TypeError(
                "apply must return (logits, cache) or (logits, cache, extras), got "
                f"{type(returned).__name__}."
            )
        logits, own, *extras = returned
        output = Output(logits, *extras)
        shape = getattr(logits, "shape", type(logits).__name__)
        if getattr(logits, "ndim", 0) != 3 or shape[:2] != step.tokens.shape:
            raise ValueError(
                f"apply must return logits [rows, t, vocabulary] for tokens "
                f"{list(step.tokens.shape)}, but returned {shape}."
            )
        if any(jnp.shape(x)[:2] != shape[:2] for x in output.extras.values()):
            raise ValueError("apply's extras must be a dict of arrays [rows, t, ...].")
        return output, own

    def _probe(self, own: Any, length: int, inputs: Any) -> tuple[Any, tuple[bool, ...], bool]:
        """Traces a step for one more example.

        Returns:
            The cache's batch axes; which of its leaves a step leaves as they are; and whether the
            step reads what tells padding apart.
        """
        rows = len(inputs[0]) + 1
        is_fixed: list[bool] = []

        def make(inputs: Any) -> tuple[Any, Step]:
            inputs = jax.tree.map(lambda x: jnp.concatenate([x, x[:1]]), inputs)
            step = _step(jnp.zeros((rows, 1), jnp.int32), jnp.int32(0), length, *inputs)
            return as_arrays(self.make_cache(self.params, rows, length, inputs[1])), step

        def call(mask: Array, real: Array, own: Any, step: Step) -> Any:
            before, form = jax.tree.flatten(own, is_leaf=is_node)
            output, own = self._call(own, step.replace(mask=mask, real=real))
            after, new_form = jax.tree.flatten(own, is_leaf=is_node)
            if len(after) != len(before):
                raise ValueError(
                    f"apply returned the cache {new_form}, but init_cache made {form}. Allocate "
                    "it whole in init_cache."
                )
            is_fixed.extend(a is b for a, b in zip(before, after, strict=True))
            return output.logits, own

        try:
            larger, step = jax.eval_shape(make, inputs)
            flow = Dataflow(call, step.mask, step.real, larger, step)
        except Exception as error:
            error.add_note(
                f"The functions given to from_apply were called for {rows} rows. They must take "
                "any number, and get whatever belongs to an example from the search's source."
            )
            raise
        return probe_axes(own, larger), tuple(is_fixed), any(flow.needs()[:2])


def _step(
    tokens: Array, index: Array, length: int, first: Array, source: Any, source_mask: Array | None
) -> Step:
    """Describes `tokens` at slot `index`, in rows whose `first` real slots [rows] are given."""
    own, slots = index + arange(tokens.shape[1], 2), arange(length, 3)
    positions = own - first[:, None]
    mask = (slots >= first[:, None, None]) & (slots <= own[..., None])
    mask |= slots == own[..., None]  # A softmax over no slot at all could give NaN.
    return Step(tokens, positions.clip(min=0), index, mask, positions >= 0, source, source_mask)


def _with_params(fn: Callable[..., Any], params: Mixed, *args: Any, **kwargs: Any) -> Any:
    return fn(params.value, *args, **kwargs)


def _on_mixed(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn` as a pytree that takes `Mixed` parameters, which can cross into a trace."""
    if is_opaque(tree := as_pytree(fn)):
        return Opaque(functools.partial(_with_params, fn))
    return Partial(_with_params, tree)


def from_apply(
    apply: Callable[..., Any],
    init_cache: Callable[..., Any],
    params: Any,
    encode: Callable[..., Any] | None = None,
    *,
    start_id: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
) -> Model:
    """Makes a model from a function that takes its cache as an argument.

    Prompts are padded on the left and read in one call. If `apply` reads neither `step.mask` nor
    `step.real`, it is shown no padding, and reads them in pieces instead.

    Args:
        apply: Maps `(params, cache, step)` to `(logits [rows, t, V], cache)`, for a `Step` of any
            number of rows and tokens. A third value, a dict of [rows, t, ...] arrays, comes back in
            `Result.extras`.
        init_cache: Maps `(params, batch, length, source)` to the cache before any token, with
            `length` slots. `source` is as in `Step`. The cache's batch axes are found.
        params: Any pytree, such as an NNX or Equinox module. Leaves other than arrays are
            compiled in.
        encode: Maps `(params, source)` to `step.source`, once per example. Token ids come as an
            array [B, S] filled with `pad_id`. If it has a parameter `source_mask`, that gets their
            mask [B, S], and sources of nearby lengths share a program.
        start_id: The decoder's first token. With it, a search without `source` reads its prompt as
            the source.
        eos_id: The id, or ids, that end an output unless the search says otherwise.
        pad_id: What fills results past their end, and pads a source of ids.
        vocab_size: The real size of a padded vocabulary. Prompts with larger ids are refused.
        max_length: The model's context. A search that needs more is refused.

    Returns:
        The model. Each search traces the functions again, and so sees what they capture now. A
        `jax.tree_util.Partial` is traced only for new shapes, as by `jax.jit`.

    Example:
        >>> def apply(table, seen, step):  # The next token is the sum of all so far.
        ...     seen = jax.lax.dynamic_update_slice_in_dim(seen, step.tokens, step.index, axis=1)
        ...     return table[jnp.where(step.mask, seen[:, None], 0).sum(-1)], seen
        >>> def init_cache(table, batch, length, source):
        ...     return jnp.zeros((batch, length), jnp.int32)
        >>> model = jb.from_apply(apply, init_cache, jnp.eye(20))
        >>> jb.greedy(model, [[1], [1, 2]], max_new_tokens=3).to_lists()
        [[[1, 2, 4]], [[3, 6, 12]]]
    """
    functions = {"apply": apply, "init_cache": init_cache, "encode": encode or apply}
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(f"{name} must be a function, got {type(fn).__name__}.")
    traits = Traits(
        start_id=start_id,
        eos_id=eos_id,
        pad_id=pad_id,
        vocab_size=vocab_size,
        max_length=max_length,
        tokens_per_call=_TOKENS_PER_PIECE,
        predicts=True,
        pads_left=True,
        takes_source=True,
        pads_source=encode is not None and "source_mask" in inspect.signature(encode).parameters,
    )
    return Applied(
        _on_mixed(apply),
        _on_mixed(init_cache),
        encode and _on_mixed(encode),
        Mixed.of(params),
        traits,
    )
