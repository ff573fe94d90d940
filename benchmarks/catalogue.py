"""Times beam search over a catalogue beside STATIC, and prints a table.

git clone https://github.com/youtube/static-constraint-decoding
python -m benchmarks.catalogue static-constraint-decoding

The model is a table of logits by the last token, so most of the time is the search's. STATIC runs
with its default of two dense levels, and with one. Ratios are to the faster of the two.
"""

import argparse
import functools
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxbeam as jb
from benchmarks.report import print_table

SHAPES = [(2, 70, 2048, 8), (16, 128, 2048, 4), (64, 256, 256, 4)]  # B, K, V, levels
SEEN = 100


def table_step(table, ids, cache):
    return table[ids[:, 0]], cache


def ours(table, items, batch, num_beams):
    """Returns a call of the search as it is, one inside `jit`, and one there with exclusions."""
    model = jb.from_closure(jax.tree_util.Partial(table_step, table), {})
    catalogue, prompt = jb.processors.choices(items, eos=False), np.zeros((batch, 1), np.int32)
    seen = jnp.asarray(np.random.default_rng(1).integers(len(items), size=(batch, SEEN)))

    def search(model, prompt, catalogue, seen=None):
        chain = [catalogue if seen is None else catalogue.excluding(seen)]
        settings = {"num_beams": num_beams, "max_new_tokens": items.shape[1], "processors": chain}
        return jb.beam_search(model, prompt, **settings).tokens

    return [
        functools.partial(search, model, prompt, catalogue),
        functools.partial(jax.jit(search), model, prompt, catalogue),
        functools.partial(jax.jit(search), model, prompt, catalogue, seen),
    ]


def static(table, items, batch, num_beams):
    """Returns a call of STATIC for each number of dense levels that it offers."""
    from static_decoding.csr_utils import build_static_index
    from static_decoding.decoding_jax import sparse_transition_jax

    def model(ids, key):
        return table[ids], key

    def with_dense_levels(levels):
        edges, rows, widths, *masks = build_static_index(in_order, len(table), levels)
        sizes = (batch, num_beams, num_beams, 0, items.shape[1], len(table), widths)
        arrays = jax.device_put((edges, rows, *masks))
        return functools.partial(sparse_transition_jax, model, key, *sizes, *arrays, levels)

    in_order, key = items[np.lexsort(items.T[::-1])], jax.random.key(0)
    return [with_dense_levels(1), with_dense_levels(2)]


def milliseconds(calls, rounds):
    """Returns each call's median. They take turns, so that a busy machine slows them alike."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            for _ in range(3):
                start = time.perf_counter()
                call().block_until_ready()
                own.append(1e3 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", help="a checkout of youtube/static-constraint-decoding")
    parser.add_argument("--items", type=int, default=10**6)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    sys.path.insert(0, options.peer)

    rows, ratios = [], []
    for shape in SHAPES:
        batch, num_beams, vocab_size, levels = shape
        rng = np.random.default_rng(0)
        table = jnp.asarray(rng.normal(size=(vocab_size, vocab_size)), jnp.float32)
        items = rng.integers(vocab_size, size=(options.items, levels), dtype=np.int32)
        calls = [call for make in (ours, static) for call in make(table, items, batch, num_beams)]
        plain, jitted, _, *theirs = (np.asarray(call()) for call in calls)
        is_equal = np.all([(x == plain).all(-1) for x in (jitted, *theirs)], axis=0)
        *own, one_level, two_levels = milliseconds(calls, options.rounds)
        peer = min(one_level, two_levels)
        ratios.append([peer / x for x in own])
        cells = [f"{x:.2f} ({peer / x:.2f}×)" for x in own]
        peers = f"{two_levels:.2f}", f"{one_level:.2f}"
        rows.append([shape, *peers, *cells, f"{is_equal.sum()}/{is_equal.size}"])
    means = [f"**{statistics.geometric_mean(column):.2f}×**" for column in np.transpose(ratios)]
    header = ["B, K, V, levels", "STATIC, ms", "With one dense level", "jaxbeam"]
    header += ["In `jit`", f"In `jit`, {SEEN} excluded"]
    print_table([*header, "Equal results"], [*rows, ["Geometric mean", "", "", *means, ""]])


if __name__ == "__main__":
    main()
