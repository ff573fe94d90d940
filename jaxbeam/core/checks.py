"""Turns arguments into arrays, and refuses bad ones by name."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbeam.core.arrays import NO_TOKEN, array_module


def known(value: Any) -> np.ndarray | None:
    """Returns the value on the host, or None if it is traced or spread over processes."""
    if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return None
    return np.asarray(value)


def is_traced_or_sharded(value: Any) -> bool:
    """Says whether `value` has to stay in JAX's hands."""
    return isinstance(value, jax.core.Tracer) or (
        isinstance(value, jax.Array) and value.sharding.num_devices > 1
    )


def is_key(value: Any) -> bool:
    """Says whether `value` is an array of typed random keys, which NumPy cannot hold."""
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_array(value: Any) -> Any:
    """Keeps values on the host where it can, because there they can be checked even in `jit`."""
    try:
        return value if is_traced_or_sharded(value) or is_key(value) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)


def size(name: str, value: Any) -> int:
    """Checks a number that sets a shape."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} sets a shape and cannot be traced: list it in static_argnames.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
    if int(value) >= 2**31:
        raise ValueError(f"{name} is {value}, which is out of range: use 1 to 2**31 - 1.")
    return int(value)


def floats(
    name: str,
    value: Any,
    wanted: str = "finite",
    valid: Callable[[np.ndarray], Any] = np.isfinite,
) -> Any:
    """Returns `value` in float32, after checking it with `valid` unless it is traced."""
    array = as_array(value)
    host = known(array)
    if host is not None and (host.dtype.kind in "OSU" or not np.all(valid(host))):
        raise ValueError(f"{name} must be {wanted}, got {np.array2string(host, threshold=8)}.")
    return array.astype(np.float32)


def positive(name: str, value: Any) -> Any:
    """Returns `value` in float32, and refuses a number that is not above 0."""
    return floats(name, value, "above 0", lambda x: (x > 0) & np.isfinite(x))


def not_negative(name: str, value: Any) -> Any:
    """Returns `value` in float32, and refuses a number below 0."""
    return floats(name, value, "0 or more", lambda x: (x >= 0) & np.isfinite(x))


def integers(name: str, value: Any, lowest: int = 0) -> Any:
    """Returns `value` in int32, after checking its type and, unless it is traced, its range."""
    array = as_array(value)
    # NumPy keeps integers that need more than 64 bits as objects.
    is_huge = array.dtype == object and all(type(x) is int for x in array.flat)
    if array.size and array.dtype.kind not in "iu" and not is_huge:
        raise TypeError(f"{name} must hold integers, got {array.dtype}.")
    host = known(array)
    if host is not None and host.size and not lowest <= host.min() <= host.max() < 2**31:
        bad = host.min() if host.min() < lowest else host.max()
        raise ValueError(f"{name} holds {bad}, which is out of range: use {lowest} to 2**31 - 1.")
    return array.astype(np.int32)


def ids_below(name: str, ids: Any, vocab_size: int | None) -> None:
    """Refuses ids past the end of the vocabulary, where both are known."""
    host = None if vocab_size is None else known(ids)
    if host is not None and host.size and host.max() >= vocab_size:
        raise ValueError(
            f"{name} holds id {host.max()}, outside the model's vocabulary: "
            f"use ids below {vocab_size}."
        )


def flatten_lists(name: str, rows: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns all ids of a list of lists, end to end, and the length of each list."""
    try:
        lengths = np.fromiter(map(len, rows), np.int32, len(rows))
    except TypeError:
        raise TypeError(
            f"{name} must be a list of lists of token ids. For a single one, write [ids]."
        ) from None
    ids = integers(name, list(itertools.chain.from_iterable(rows)))
    if ids.ndim != 1:
        raise TypeError(f"{name} must be a list of lists of token ids, but is nested deeper.")
    return ids, lengths


def id_table(name: str, rows: Any) -> Any:
    """Returns lists of ids as an int32 table [rows, longest], right-padded with `NO_TOKEN`.

    An array may have its `NO_TOKEN`s on either side.
    """
    if getattr(rows, "ndim", None) == 2:
        table = integers(name, rows, lowest=NO_TOKEN)
        return padding_last(table, table != NO_TOKEN)
    ids, lengths = flatten_lists(name, rows)
    columns = np.arange(lengths.max(initial=0))
    index = (lengths.cumsum() - lengths)[:, None] + columns
    padded = array_module(ids).append(ids, np.int32(NO_TOKEN))
    return padded[np.where(columns < lengths[:, None], index, -1)]


def padding_last(ids: Any, real: Any) -> Any:
    """Moves the `real` ones of `ids` [B, P] to the left, in their order."""
    if array_module(ids, real) is np:
        return np.take_along_axis(ids, np.argsort(~real, axis=1, kind="stable"), axis=1)
    return jax.lax.sort_key_val(~real, ids)[1]


def rounded(table: Any, least: tuple[int, ...], left: bool = False) -> Any:
    """Pads the last axes of a table of ids with `NO_TOKEN`, so that similar ones share a program.

    Each becomes a power of two, and no smaller than in `least`. A table without rows stays so.
    """
    widths = [(0, 0)] * (table.ndim - len(least))
    for size, smallest in zip(table.shape[len(widths) :], least, strict=True):
        more = max(smallest, 1 << max(0, size - 1).bit_length()) - size
        widths.append((more, 0) if left else (0, more))
    return array_module(table).pad(table, widths, constant_values=NO_TOKEN) if len(table) else table


def phrase_table(name: str, phrases: Any) -> np.ndarray:
    """`id_table` for a set of token sequences, where neither the set nor a member may be empty."""
    table = np.asarray(id_table(name, phrases))
    if not table.size or (table[:, 0] == NO_TOKEN).any():
        raise ValueError(f"{name} needs at least one sequence, and no sequence may be empty.")
    return table


@dataclasses.dataclass(frozen=True)
class Bounds:
    """What the settings of one call must fit. Each method raises an error that names the setting.

    Attributes:
        batch: The number of examples.
        vocab_size: None until the model has been traced.
        max_new_tokens: The largest limit of any example.
    """

    batch: int
    vocab_size: int | None
    max_new_tokens: int

    def check_ids(self, name: str, ids: Any) -> None:
        """Refuses ids past the end of the vocabulary."""
        ids_below(name, ids, self.vocab_size)

    def check_rows(self, name: str, value: Any, ndim: int = 0) -> None:
        """Refuses a setting that is neither shared (`ndim` axes) nor one row per example."""
        if value.ndim != ndim and (value.ndim != ndim + 1 or len(value) != self.batch):
            raise ValueError(
                f"{name} has shape {value.shape}: give one row for each of the "
                f"{self.batch} examples."
            )

    def check_phrases(self, name: str, table: Any) -> None:
        """Refuses phrases [..., L], padded with -1, that no output can hold."""
        self.check_ids(name, table)
        self.check_fits(name, (table != NO_TOKEN).sum(-1))

    def check_fits(self, name: str, length: Any) -> None:
        """Refuses a token sequence that is longer than any output can be."""
        host = known(length)
        if host is not None and host.max(initial=0) > self.max_new_tokens:
            raise ValueError(
                f"{name} holds a sequence of {host.max()} tokens, longer than "
                f"max_new_tokens={self.max_new_tokens}. Raise max_new_tokens."
            )
