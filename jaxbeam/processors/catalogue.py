"""`choices`: the output is one of a set of sequences, or of each example's part of that set."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks, pytree
from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.processors import subsets, trie
from jaxbeam.processors.base import Context
from jaxbeam.processors.menu import Ending, Lister, Menu

_MOST_LISTED = 512  # A step reads a longer list of exclusions more slowly than a bit for each item.


class _Items(pytree.PyTree):
    """What is known of each item, in the caller's order."""

    ranks: Array
    lengths: Array | None  # None if all are equal
    shortest: int = pytree.static()
    longest: int = pytree.static()


class Catalogue(Lister):
    """The processor that `choices` returns. Its methods narrow it, in any order and number.

    All that they return share one trie. A token is allowed only if it leads to an item that is
    left, and equal items give their output for as long as one of them is.
    """

    trie: trie.Trie
    root: Array = pytree.per_example()
    root_stop: Array = pytree.per_example()
    largest_id: Array
    items: _Items | None  # A search runs without them, so that their number sets no shape.
    subset: subsets.AllBut | subsets.Marked | None = None

    def excluding(self, seen: ArrayLike | Sequence[Sequence[int]]) -> Self:
        """Leaves out some items for each example.

        Args:
            seen: [B, M] indices into the items, padded with -1; or a list for each example; or [M]
                for all. It may be traced, and an index out of range is then ignored.

        Returns:
            The narrower catalogue.

        Example:
            >>> model = jb.from_function(lambda tokens, lengths: jnp.zeros((len(tokens), 4)))
            >>> catalogue = jb.processors.choices([[1, 2], [1, 3], [2, 0]], eos=False)
            >>> unseen = catalogue.excluding([[0], [0, 1]])
            >>> jb.greedy(model, [[0], [0]], max_new_tokens=2, processors=[unseen]).to_lists()
            [[[1, 3]], [[2, 0]]]
        """
        ranks = self._shared_items("excluding").ranks
        if isinstance(seen, list | tuple) and any(np.ndim(row) for row in seen):
            seen = _padded([checks.integers("excluding", row, NO_TOKEN) for row in seen])
        indices = checks.integers("excluding", seen, lowest=NO_TOKEN)
        if indices.ndim not in (1, 2):
            raise ValueError(f"excluding needs indices [batch, M], got shape {indices.shape}.")
        if (host := checks.known(indices)) is not None and host.max(initial=0) >= len(ranks):
            raise ValueError(
                f"excluding holds index {host.max()}, but the catalogue has {len(ranks)} items."
            )
        subset = self.subset or subsets.AllBut(np.full(0, subsets.NO_RANK, np.int32))  # type: ignore[arg-type]
        rounded = checks.rounded(indices[None], (subsets.RANKS_AT_ONCE,))[0]
        if rounded.shape[-1] > _MOST_LISTED:
            subset = subset.among(subsets.everything(len(ranks)))
        return self.replace(subset=subset.without(subsets.ranks_at(rounded, ranks)))

    def only(self, allowed: ArrayLike) -> Self:
        """Keeps some items for each example. It takes a pass over the mask, and 2 bits an item.

        Args:
            allowed: Booleans [B, items], or [items] for all examples. It may be traced.

        Returns:
            The narrower catalogue.

        Example:
            >>> model = jb.from_function(lambda tokens, lengths: jnp.zeros((len(tokens), 4)))
            >>> catalogue = jb.processors.choices([[1, 2], [1, 3], [2, 0]], eos=False)
            >>> in_stock = catalogue.only([[False, True, True]])
            >>> jb.beam_search(model, [[0]], max_new_tokens=2, processors=[in_stock]).to_lists()
            [[[1, 3], [2, 0]]]
        """
        ranks, mask = self._shared_items("only").ranks, checks.as_array(allowed)
        if mask.dtype != bool or mask.ndim not in (1, 2) or mask.shape[-1] != len(ranks):
            raise ValueError(
                f"only needs booleans [batch, {len(ranks)}], one for each item; got "
                f"{mask.dtype}{list(mask.shape)}."
            )
        marked = subsets.marked(mask, ranks)
        return self.replace(subset=marked if self.subset is None else self.subset.among(marked))

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("choices", self.largest_id)
        bounds.check_rows("choices", self.root)
        if self.items is not None:
            bounds.check_fits("choices", self.items.longest)
        if self.subset is not None and self.subset.rows.shape[:-1] not in ((), (bounds.batch,)):
            raise ValueError(
                f"excluding or only was given {len(self.subset.rows)} rows: give one for each of "
                f"the {bounds.batch} examples."
            )

    def for_search(self, bounds: checks.Bounds, minimum: Array, limit: Array) -> Self:
        self.check(bounds)
        items, least, most = self.items, checks.known(minimum), checks.known(limit)
        assert items is not None
        if self.ending is not Ending.EOS and (least is None or least.max() > items.shortest):
            raise ValueError(
                "With choices(eos=False), min_new_tokens cannot be traced or above the shortest "
                f"item's {items.shortest} tokens. Lower it, or build the choices without those."
            )
        narrowed = self
        # The trie knows a node's shortest item, which may be one that is gone or has been passed.
        may_mislead = self.subset is not None or self.ending is Ending.NESTED
        all_fit = most is not None and most.min() >= items.longest
        if may_mislead and items.lengths is not None and not all_fit:
            fits = items.lengths <= jnp.asarray(limit)[..., None]
            fitting = subsets.marked(fits, items.ranks)
            narrowed = self.replace(subset=self.subset.among(fitting) if self.subset else fitting)
        return narrowed.replace(items=None)

    def init(self, context: Context) -> Any:
        shape = context.history.shape[:2]
        roots = (self.root, self.root_stop)
        return trie.Node(*(jnp.broadcast_to(x.reshape(-1, 1), shape) for x in roots))

    def update(self, tokens: Array, context: Context) -> Any:
        return self.trie.follow(context.state, tokens)

    def menu(self, context: Context) -> Menu:
        return trie.menu(self.trie, self.subset, self.ending, context)

    def _shared_items(self, method: str) -> _Items:
        if self.root.ndim:
            raise ValueError(f"{method} needs one set for all examples, not per_example=True.")
        assert self.items is not None
        return self.items


def choices(
    seqs: Sequence[Any] | ArrayLike, *, per_example: bool = False, eos: bool = True
) -> Catalogue:
    """Makes the output one of the token sequences `seqs`, its items.

    The largest limit must hold every item. An item that is longer than an example's own limit is
    not open to it. Memory is 13 bytes per token, rounded up to a power of two so that sets of
    similar size share a compiled program, and up to 8 per item.

    Args:
        seqs: Lists of ids, or an array [items, L] padded with -1.
        per_example: `seqs` holds one such set for each example.
        eos: Whether EOS follows the item. If not, a hypothesis ends with its item's last token and
            status `STOP_SEQUENCE`, and EOS ids are tokens like any other.

    Returns:
        The processor, which `excluding` and `only` narrow for each example.

    Example:
        >>> model = jb.from_function(lambda tokens, lengths: jax.nn.one_hot(lengths, 4))
        >>> catalogue = jb.processors.choices([[3, 3], [1, 2], [1, 0]], eos=False)
        >>> jb.beam_search(model, [[0]], max_new_tokens=2, processors=[catalogue]).to_lists()
        [[[1, 2], [1, 0], [3, 3]]]
    """
    sets: Any = seqs if per_example else [seqs]
    if not len(sets) or not all(len(members) for members in sets):
        raise ValueError("choices got an empty set: give at least one sequence.")
    ids, lengths = map(np.concatenate, zip(*map(_flattened, sets), strict=True))
    shortest, longest = int(lengths.min()), int(lengths.max())
    if not (eos or shortest):
        raise ValueError(f"With eos=False no item may be empty, but item {lengths.argmin()} is.")
    built, roots, ranks, is_nested = trie.build(ids, lengths, np.array(list(map(len, sets))))
    ending = Ending.TOGETHER if shortest == longest else Ending.APART
    ending = Ending.EOS if eos else Ending.NESTED if is_nested else ending
    root, stop = roots if per_example else (x[0] for x in roots)
    largest_id: Any = np.int32(ids.max(initial=0))
    items = _Items(
        ranks, None if shortest == longest else jax.device_put(lengths), shortest, longest
    )
    return Catalogue(ending, built, root, stop, largest_id, items)


def _flattened(members: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns all ids of a set, end to end, and each item's length."""
    if isinstance(members, jax.core.Tracer):
        raise TypeError(
            "choices cannot be traced. Build it outside jit, and pass the processor in."
        )
    if getattr(members, "ndim", None) != 2:
        return checks.flatten_lists("choices", members)
    table = checks.integers("choices", np.asarray(members), lowest=NO_TOKEN)
    return table[table != NO_TOKEN], (table != NO_TOKEN).sum(1, dtype=np.int32)


def _padded(rows: list[Any]) -> Any:
    if any(row.ndim != 1 for row in rows):
        raise ValueError("excluding needs one list of indices for each example.")
    width = max(map(len, rows))
    return [[*row, *[NO_TOKEN] * (width - len(row))] for row in rows]
