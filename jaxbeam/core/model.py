"""The protocol between a search and a model."""

import dataclasses
import enum
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import arange, scatter, while_loop
from jaxbeam.core.pytree import PyTree


class Prefill(enum.IntEnum):
    """How much a model's `prefill` can do. Each kind can also do those before it."""

    LOCKSTEP = 0
    """It reads equally many tokens of each example, which may be none."""
    RAGGED = 1
    """It reads a different number of each."""
    PREDICTS = 2
    """It also returns the output after each example's last token."""


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a search needs to know about a model before it calls it."""

    eos_id: tuple[int, ...] = ()
    pad_id: int = 0
    start_id: int | None = None
    """Set for an encoder-decoder model: the decoder's first token. The prompt is the source."""
    vocab_size: int | None = None
    """Logits past this size are padding. None means that there is no padding."""
    input_vocab_size: int | None = None
    """Prompt ids must lie below this."""
    max_length: int | None = None
    """The context: prompt and output together may not be longer."""
    prefill: Prefill = Prefill.LOCKSTEP
    masks_source: bool = True
    """An encoder-decoder model ignores its source's padding."""
    parallel_steps: bool = False
    """`step` takes several tokens per row."""
    rebatchable: bool = False
    """Examples can be regrouped: every cache leaf leads with B, and zero padding is harmless."""
    bake_weights: bool = False
    """Outside `jit`, compile the weights into the loop as constants."""

    @classmethod
    def of(cls, *, eos_id: Any = None, **traits: Any) -> Self:
        """Builds traits from a user's keywords, where `eos_id` may be an id, several or None."""
        ids = checks.integers("eos_id", () if eos_id is None else eos_id)
        return cls(eos_id=tuple(np.ravel(ids).tolist()), **traits)


class Prompt(PyTree):
    """A batch of token sequences, padded on the right."""

    tokens: Array  # [B, P]
    lengths: Array  # [B]

    @property
    def mask(self) -> Array:
        """[B, P], true for real tokens."""
        return arange(self.tokens.shape[1], 2) < self.lengths[:, None]


class Output(PyTree):
    """What a model says after each of t tokens."""

    logits: Array  # [rows, t, V]
    extras: dict[str, Array]  # each [rows, t, ...]


class Model(PyTree):
    """A pytree of weights that can read a prompt and then take steps.

    Subclasses have a `traits` attribute, usually a `static()` field.
    """

    def prefill(
        self, prompt: Prompt, source: Prompt | None, max_length: int
    ) -> tuple[Output | None, Any]:
        """Reads `prompt.lengths` tokens of each example, and returns a cache for B rows.

        `traits.prefill` says which lengths may come, and whether an output is returned too. The
        cache must hold `max_length` positions.
        """
        raise NotImplementedError

    def step(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        """Reads `tokens` [rows, t], where t is 1 unless `traits.parallel_steps`."""
        raise NotImplementedError

    def cache_axes(self, cache: Any, batch: int) -> Any:
        """Returns the batch axes of the cache that `prefill` gave, as a prefix tree."""
        return 0

    def with_shortlist(self, ids: Array) -> "Model":
        """Returns a model that gives -inf to every token but `ids` [S]."""
        return Shortlisted(self, ids)

    traits = Traits()


class Shortlisted(Model):
    """Masks the logits of a model that cannot shrink its output projection."""

    model: Model
    ids: Array  # [S]

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return self.model.traits

    def prefill(
        self, prompt: Prompt, source: Prompt | None, max_length: int
    ) -> tuple[Output | None, Any]:
        output, cache = self.model.prefill(prompt, source, max_length)
        return output and self._mask(output), cache

    def step(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        output, cache = self.model.step(tokens, cache)
        return self._mask(output), cache

    def cache_axes(self, cache: Any, batch: int) -> Any:
        return self.model.cache_axes(cache, batch)

    def _mask(self, output: Output) -> Output:
        listed = output.logits.at[..., self.ids].get(mode="clip")
        return output.replace(logits=spread_logits(listed, self.ids, output.logits.shape[-1]))


def spread_logits(logits: Array, ids: Array, vocab_size: int) -> Array:
    """Places the logits [rows, t, S] of `ids` [S] in the whole vocabulary, among -inf."""
    nothing = jnp.full((*logits.shape[:2], vocab_size), -jnp.inf, logits.dtype)
    return scatter(nothing, ids[None, None], logits)


def real_logits(model: Model, output: Output) -> Array:
    """Returns the logits in float32, without a padded vocabulary's padding."""
    vocab_size, width = model.traits.vocab_size, output.logits.shape[-1]
    if vocab_size is not None and vocab_size > width:
        raise ValueError(f"vocab_size is {vocab_size}, but the model gives only {width} logits.")
    return output.logits[..., :vocab_size].astype(jnp.float32)


def checked_step(model: Model, tokens: Array, cache: Any) -> tuple[Output, Any]:
    """`model.step`, with an error that names the leaf if the cache does not keep its form."""
    # Described first, and rebuilt, because closures often change the cache's dicts in place.
    before = _describe(cache)
    output, new_cache = model.step(tokens, jax.tree.map(lambda x: x, cache))
    new_cache = as_arrays(new_cache)
    after = _describe(new_cache)
    for name in before | after:
        if before.get(name) != after.get(name):
            raise ValueError(
                f"The model changed cache{name} from {before.get(name, 'absent')} to "
                f"{after.get(name, 'absent')}. A step must keep the cache's structure, shapes and "
                "dtypes: allocate it whole before decoding, and update it in place."
            )
    forms: Any = [jax.tree.structure(x) for x in (cache, new_cache)]
    if forms[0] != forms[1]:
        raise ValueError(
            f"The model changed the cache's structure from {forms[0]} to {forms[1]}. Return the "
            "same containers that came in."
        )
    return output, new_cache


def feed_in_lockstep(model: Model, prompt: Prompt, cache: Any, chunk: int = 1) -> Any:
    """Prefills through `model.step`: `chunk` tokens at a time, then the rest one by one."""
    length = prompt.lengths.min()

    def feed(carry: tuple[Array, Any], size: int) -> tuple[Array, Any]:
        def read(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            tokens = jax.lax.dynamic_slice_in_dim(prompt.tokens, carry[0], size, axis=1)
            return carry[0] + size, checked_step(model, tokens, carry[1])[1]

        return while_loop(lambda carry: carry[0] + size <= length, read, carry, like=prompt)

    carry = (jnp.int32(0), as_arrays(cache))
    for size in sorted({chunk, 1}, reverse=True):
        if size < prompt.tokens.shape[1]:  # The search itself feeds the last token.
            carry = feed(carry, size)
    return carry[1]


def is_debugging() -> bool:
    """Says whether `jit` is off, as under `loop="python"`."""
    return jax.config.values["jax_disable_jit"]


def as_arrays(tree: Any) -> Any:
    """Gives every leaf a fixed dtype, so that a loop over them is traced once."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def _describe(cache: Any) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(cache)
    return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}
