"""`score`: the log-probabilities of given outputs."""

from __future__ import annotations

import contextlib
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.api.arguments import read_eos_ids
from jaxbeam.api.inputs import read_inputs, read_tokens
from jaxbeam.api.options import EosIds, IdLists
from jaxbeam.core import checks
from jaxbeam.core.arrays import array_module, resize, with_batch
from jaxbeam.core.mesh import with_automatic_axes
from jaxbeam.core.model import Model, Tokens, checked_model
from jaxbeam.core.result import Result, Status
from jaxbeam.engine import sizing
from jaxbeam.engine.call import exact_sizes, resized
from jaxbeam.engine.compilation import Compiled, is_transformed
from jaxbeam.engine.sharding import is_local
from jaxbeam.engine.traced import Finished
from jaxbeam.search import teacher_forcing
from jaxbeam.search.state import Sizes
from jaxbeam.search.teacher_forcing import Continuations

_Examples = tuple[Tokens, Any, Continuations, Array]  # prompts, sources, continuations and EOS ids


def score(
    model: Model,
    prompt: IdLists,
    continuation: IdLists | Result,
    *,
    source: Any = None,
    prompt_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    continuation_mask: ArrayLike | None = None,
    eos_id: EosIds | None = None,
    pad_id: int | None = None,
) -> Result:
    """Scores one continuation of each prompt, or each hypothesis of a search's `Result`.

    Add the EOS to a continuation to score it too. A prompt is read once, and a model that has a
    `prefill` reads many tokens at a time. A large call runs in pieces, and so needs little more
    memory than a small one. `jax.grad` works through it. The keywords are as in `Options`.

    Returns:
        A `Result` whose `scores` [B, N] are the model's total log-probabilities, without processors
        or penalties. An empty slot stays empty. For lists or an array, N = 1.

    Example:
        >>> chances = jnp.array([[1.0, 0.0, 0.0], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
        >>> model = jb.from_closure(lambda ids, _: (jnp.log(chances)[ids[:, 0]], {}), {})
        >>> print(f"{jnp.exp(jb.score(model, [[1]], [[2, 0]]).scores[0, 0]):.2f}")
        0.42
    """
    traits = checked_model(model).traits
    target = _read_continuations(continuation, continuation_mask)
    batch, _, size = target.ids.shape
    if batch and not size:
        raise ValueError("Every continuation is empty, so there is nothing to score.")
    rows: Any = jax.tree.leaves(prompt)[0] if isinstance(prompt, dict) and prompt else prompt
    if batch != (count := len(rows)):
        raise ValueError(f"continuation needs a sequence for each of {count} prompts; got {batch}.")
    lengths = checks.known(target.lengths)
    longest = size if lengths is None else lengths.max(1)
    own, source = read_inputs(traits, prompt, prompt_mask, source, source_mask, longest)
    eos_ids = read_eos_ids(traits.eos_id if eos_id is None else eos_id)
    checks.Bounds(batch, None, size).check_rows("eos_id", eos_ids, ndim=1)
    eos_ids = with_batch(eos_ids, batch, ndim=1)
    padding = checks.integers("pad_id", traits.pad_id if pad_id is None else pad_id, -(2**31))

    examples, sizes, finished = (own, source, target, eos_ids), exact_sizes(own, source, size), None
    if _is_on_host((model, examples)):
        # A model may take no more positions than the call needs, and not have said so. Any other
        # fault is raised again below.
        with contextlib.suppress(Exception):
            finished = _score_padded(model, examples, padding, sizes)
    finished = finished or _score(model, examples, padding, sizes)
    checks.ids_below("continuation", target.ids, finished.vocab_size)
    return finished.result


def _read_continuations(given: IdLists | Result, mask: ArrayLike | None) -> Continuations:
    if not isinstance(given, Result):
        tokens = read_tokens("continuation", given, mask)
        return Continuations(tokens.ids[:, None], tokens.lengths[:, None])
    if mask is not None:
        raise ValueError("continuation_mask goes with an array. A Result has its own lengths.")
    if given.tokens.ndim != 3:
        raise ValueError(f"A Result's tokens must be [B, N, T], got {given.tokens.shape}.")
    parts: Any = [given.tokens, given.lengths, given.status]
    ids, lengths, status = jax.device_get(parts) if _is_on_host(parts) else parts
    xp = array_module(ids, lengths, status)
    ids = xp.where(np.arange(ids.shape[2])[None, None] < lengths[..., None], ids, 0)
    return Continuations(ids, xp.where(status == int(Status.EMPTY), -1, lengths))


def _is_on_host(tree: Any) -> bool:
    return not is_transformed() and is_local(tree)


def _score_padded(
    model: Model, examples: _Examples, pad_id: Array, given: Sizes
) -> Finished | None:
    """Scores at round sizes, which similar calls share. Returns None if that gives only NaN."""
    lengths = np.asarray(examples[2].lengths)
    needed = given._replace(output=max(1, int(lengths.max())))
    sizes, batch = sizing.round_sizes(needed, model.traits), len(lengths)
    if given.prompt == 1:  # Then there is nothing to read before the continuation.
        sizes = sizes._replace(prompt=1)
    rows = np.arange(batch)
    if model.traits.regroupable:
        places = sizing.Places(model, sizes.output * lengths.shape[1], None)
        rows = np.resize(rows, places.for_examples(batch))
    prompt, source, target, eos_ids = jax.tree.map(lambda x: np.asarray(x)[rows], examples)
    prompt, source, target = (
        x.replace(ids=resize(x.ids, width)) if isinstance(x, Tokens | Continuations) else x
        for x, width in zip((prompt, source, target), sizes, strict=False)
    )
    finished = _score(model, (prompt, source, target, eos_ids), pad_id, sizes)
    result = jax.tree.map(lambda x: np.asarray(x)[:batch], finished.result)
    if (result.status == Status.NAN).any():
        return None
    result = resized(result, given)
    tokens = np.where(np.arange(given.output) < result.lengths[..., None], result.tokens, pad_id)
    return finished.replace(result=jax.device_put(result.replace(tokens=tokens)))


@Compiled
def _score(model: Model, examples: _Examples, pad_id: Array, sizes: Sizes) -> Finished:
    def force(model: Model, examples: _Examples, pad_id: Array) -> Finished:
        prompt, source, target, eos_ids = examples
        scored = teacher_forcing.force(model, prompt, source, target, sizes)
        return Finished(
            teacher_forcing.as_result(scored, target, eos_ids, pad_id), scored.vocab_size
        )

    return with_automatic_axes(force, model, examples, pad_id, batch_like=examples)
