"""Pictures of a search, drawn with matplotlib. Labels are never read as math or markup."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxbeam.core.display import visible
from jaxbeam.core.result import Result

Path = tuple[int, ...]

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_COLOURS = {"kept": "#1f6fb2", "pruned": "#9a9a9a", "finished": "#1b8a4c"}
_MOST_NODES = 2000


def search_tree(result: Result, label: Callable[[int], str] = str, example: int = 0) -> Figure:
    """Draws every beam of one example, with its token and its total log-probability.

    Kept branches lead to a result, and finished nodes end one. `result` needs `return_tree=True`.
    `label` names a token, as `pipe.tokenizer.label` does.

    Returns:
        The figure.
    """
    if result.tree is None:
        raise ValueError("The result holds no tree: search with return_tree=True.")
    result = jax.device_get(result)
    totals, ends = _beam_totals(result, example), {}
    for rank, tokens in enumerate(result.to_lists()[example]):
        steps = np.cumsum(result.token_log_probs[example, rank])
        if tuple(tokens[:-1]) not in totals:
            raise ValueError("The tree needs whole results: search with return_prefix=True.")
        totals[tuple(tokens)], ends[tuple(tokens)] = (
            steps[len(tokens) - 1],
            result.scores[example, rank],
        )
    if len(totals) > _MOST_NODES:
        raise ValueError(
            f"The tree has {len(totals)} nodes; at most {_MOST_NODES} can be read. Use a "
            "smaller search."
        )
    kept = {path[:n] for path in ends for n in range(len(path) + 1)}
    rows = _rows(totals, kept)

    depth, height = max(map(len, totals)) + 1, max(rows.values()) + 1
    figure, axes = plt.subplots(
        figsize=(max(4, 1.05 * depth + 0.6), 0.62 * height + 0.7), layout="constrained"
    )
    for path, total in totals.items():
        colour = _COLOURS["finished" if path in ends else "kept" if path in kept else "pruned"]
        x, y = len(path), rows[path]
        text = f"{_shown(label(path[-1]))}\n{total:.2f}" if path else "start"
        box = {"boxstyle": "round,pad=0.3", "facecolor": "white", "edgecolor": colour}
        axes.text(
            x,
            y,
            text + (f"\nscore {ends[path]:.2f}" if path in ends else ""),
            ha="center",
            va="center",
            size=8,
            bbox=box,
            **_PLAIN,
        )
        if path:
            above = rows[path[:-1]]
            axes.plot(
                [x - 1, x - 0.5, x - 0.5, x],
                [above, above, y, y],
                color=colour,
                zorder=2 if path in kept else 1,
            )
    axes.set(xlim=(-0.5, depth - 0.4), ylim=(height - 0.5, -0.5))
    axes.set_axis_off()
    handles = [Line2D([], [], color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def attention(
    result: Result,
    source: Sequence[int],
    label: Callable[[int], str] = str,
    example: int = 0,
    rank: int = 0,
) -> Figure:
    """Returns a figure of how much each token of a hypothesis attended to each `source` token."""
    if "attention" not in result.extras:
        raise ValueError(
            'The result holds no attention: the model must return the extra "attention".'
        )
    length = int(result.lengths[example, rank])
    weights = np.asarray(result.extras["attention"][example, rank, :length, : len(source)])
    figure, axes = plt.subplots(
        figsize=(0.3 * len(source) + 2.5, 0.3 * length + 1.6), layout="constrained"
    )
    figure.colorbar(axes.imshow(weights, cmap="Blues", vmin=0), shrink=0.8)
    output = np.asarray(result.tokens[example, rank, :length])
    axes.set_xticks(
        range(len(source)), [_shown(label(int(x))) for x in source], rotation=90, **_PLAIN
    )
    axes.set_yticks(range(length), [_shown(label(int(x))) for x in output], **_PLAIN)
    axes.set(xlabel="source", ylabel="output")
    return figure


def _shown(text: str) -> str:
    return visible(text) if text.strip(" ") else "␣" * len(text)


def _beam_totals(result: Any, example: int) -> dict[Path, Any]:
    totals: dict[Path, Any] = {(): 0.0}
    tree = result.tree
    paths: dict[int, Path] = collections.defaultdict(tuple)
    for step in zip(
        tree.tokens[example], tree.parents[example], tree.log_probs[example], strict=True
    ):
        following = {}
        for slot, (token, parent, log_prob) in enumerate(zip(*step, strict=True)):
            if token >= 0:
                following[slot] = (*paths[parent], int(token))
                totals[following[slot]] = totals[paths[parent]] + log_prob
        paths = following
    return totals


def _rows(totals: dict[Path, Any], kept: set[Path]) -> dict[Path, int]:
    """A node's first child stays on its row; others take the first free row below it."""
    children = collections.defaultdict(list)
    for path in sorted(filter(None, totals), key=lambda path: (path not in kept, -totals[path])):
        children[path[:-1]].append(path)
    rows: dict[Path, int] = {}
    lowest_used: dict[int, int] = collections.defaultdict(lambda: -1)
    waiting: list[Path] = [()]
    while waiting:
        chain = [waiting.pop()]
        while children[chain[-1]]:
            waiting += reversed(children[chain[-1]][1:])
            chain.append(children[chain[-1]][0])
        row = 1 + max(lowest_used[len(path)] for path in chain)
        for path in chain:
            rows[path] = lowest_used[len(path)] = row
    return rows
