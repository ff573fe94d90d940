"""Conditions that end a sample in `sample_decode`."""

import numbers
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core.arrays import NO_TOKEN, arange, gather
from jaxbeam.core.functions import as_pytree
from jaxbeam.processors.bans import right_aligned


class StopDecodingCondition(Protocol):
    """Says which samples [B, N] stop.

    `sequences` is [B, N, length], with the first prompt token. `index` [B] points at the newest
    token, and `prefix_len` [B] is the prompt's length.
    """

    def __call__(self, *, index: Array, sequences: Array, prefix_len: Array) -> Array: ...


class _Attributes:
    """A pytree of its attributes, so that an equal condition made anew does not compile again."""

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [vars(self)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> Self:
        condition = object.__new__(cls)
        vars(condition).update(children[0])
        return condition


@jax.tree_util.register_pytree_node_class
class StopOnSubsequence(_Attributes):
    """Stops a sample that ends with one of `stopping_seqs`: an id, a sequence, or several."""

    def __init__(self, stopping_seqs: Any, pad_value: int = -1) -> None:
        del pad_value  # Token ids are never negative, so no other value is needed.
        if isinstance(stopping_seqs, numbers.Integral):
            stopping_seqs = [stopping_seqs]
        if not len(stopping_seqs) or np.ndim(stopping_seqs[0]) == 0:
            stopping_seqs = [stopping_seqs]
        if empty := [i for i, sequence in enumerate(stopping_seqs) if not len(sequence)]:
            # axlearn's callers and tests match this message to the letter.
            raise ValueError(
                f"Zero length stopping seqs are not supported. Zero length seqs at indices {empty}."
            )
        self.targets = right_aligned("stopping_seqs", stopping_seqs)

    def __call__(self, *, index: Array, sequences: Array, prefix_len: Array | None = None) -> Array:
        size = self.targets.shape[1]
        at = jnp.reshape(index, (-1, 1, 1)).astype(jnp.int32) + 1 - size + arange(size, 3)
        recent = jnp.where(at >= 0, gather(jnp.asarray(sequences), at), NO_TOKEN)
        targets = self.targets[None, None]
        return ((recent[:, :, None] == targets) | (targets == NO_TOKEN)).all(-1).any(-1)


@jax.tree_util.register_pytree_node_class
class StopOnMaxLength(_Attributes):
    """Stops once `index` reaches `prefix_len` + `max_num_decodes`, or the buffer's length."""

    def __init__(self, max_num_decodes: int) -> None:
        self.max_num_decodes = max_num_decodes

    def __call__(self, *, index: Array, sequences: Array, prefix_len: Array) -> Array:
        end = jnp.minimum(self.max_num_decodes + prefix_len, sequences.shape[-1])
        reached = jnp.reshape(index, (-1, 1)) >= jnp.reshape(end, (-1, 1))
        return jnp.broadcast_to(reached, sequences.shape[:2])


@jax.tree_util.register_pytree_node_class
class CompositeDecodingCondition(_Attributes):
    """Stops where any of `conditions` does."""

    def __init__(self, conditions: Sequence[StopDecodingCondition]) -> None:
        if not conditions:
            raise ValueError("conditions must contain at least one condition, but is empty.")
        self.conditions = [as_pytree(condition) for condition in conditions]

    def __call__(self, *, index: Array, sequences: Array, prefix_len: Array) -> Array:
        stop = jnp.zeros(sequences.shape[:2], jnp.bool_)
        for condition in self.conditions:
            stop |= condition(index=index, sequences=sequences, prefix_len=prefix_len)
        return stop
