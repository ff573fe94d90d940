"""The searches: `beam_search`, `greedy`, `sample`, `alternatives`, and `decode` for any other.

Each spells out the shared keywords, so that `help`, editors and type checkers show them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxbeam.api import strategies
from jaxbeam.api.options import Counts, EosIds, IdLists, Loop, Processors
from jaxbeam.api.running import entry_point, run
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.model import Model
from jaxbeam.core.result import Result
from jaxbeam.engine.callback import Listener
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.search.rule import Rule
from jaxbeam.search.strategy import Strategy


@entry_point(strategies.beam_search)
def beam_search(
    model: Model,
    prompt: IdLists,
    *,
    max_new_tokens: Counts,
    num_beams: int = 4,
    num_decodes: int | None = None,
    brevity_penalty: float | BrevityPenaltyFn | None = None,
    coverage_penalty: float = 0.0,
    rule: Rule | None = None,
    prng_key: Array | None = None,
    num_groups: int = 1,
    diversity_penalty: float = 0.0,
    required_phrases: Sequence[IdLists] | None = None,
    source: Any = None,
    min_new_tokens: Counts = 0,
    eos_id: EosIds | None = None,
    pad_id: int | None = None,
    stop_sequences: Sequence[Sequence[int]] | None = None,
    processors: Processors = (),
    forced_prefix: IdLists | None = None,
    prefix_bias: float = 0.0,
    shortlist: Sequence[int] | ArrayLike | None = None,
    prompt_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    callback: Listener | None = None,
    return_eos: bool = True,
    return_prefix: bool = True,
    return_extras: bool = True,
    return_tree: bool = False,
    output_length: int | None = None,
    batch_size: int | None = None,
    prompt_cache: PromptCache | None = None,
    loop: Loop = "lax",
) -> Result:
    """Finds the likeliest outputs. `beam_search.stream` yields their tokens as they become certain.

    Args:
        model: From `models.load`, `from_linen`, `from_nnx`, `from_closure` or `from_function`, or
            a `Model` of your own.
        prompt: Lists of ids, or an array [B, P]. For an encoder-decoder model it is the source,
            unless `source` is given.
        max_new_tokens: Generated tokens at most. `Options` describes it and the other keywords
            that all searches share.
        num_beams: How many hypotheses go on at each step.
        num_decodes: How many results to return; by default, `num_beams`.
        brevity_penalty: A number α, by default 1, ranks by total / length^α; `rules.flax()` has
            its own formula and default. Or any `BrevityPenaltyFn`.
        coverage_penalty: β adds β × Σ log min(attention, 1) over the source to each score.
        rule: From `jaxbeam.rules`; by default `transformers()`.
        prng_key: With a key, candidates are drawn in proportion to exp(total), not maximised.
        num_groups: Splits the beams into groups that avoid each other's tokens.
        diversity_penalty: What a token loses for each beam of an earlier group that took it.
        required_phrases: For each example, token sequences that every result must contain.

    Returns:
        A `Result` with each example's `num_decodes` best outputs, best first.

    Example:
        >>> chances = jnp.array([[1.0, 0.0, 0.0], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
        >>> model = jb.from_closure(lambda ids, _: (jnp.log(chances)[ids[:, 0]], {}), {}, eos_id=0)
        >>> jb.beam_search(model, [[1]], num_beams=2, max_new_tokens=4).to_lists()
        [[[2, 0], [2, 1, 2, 0]]]
    """
    return run(strategies.beam_search(locals()))


@entry_point(strategies.greedy)
def greedy(
    model: Model,
    prompt: IdLists,
    *,
    max_new_tokens: Counts,
    source: Any = None,
    min_new_tokens: Counts = 0,
    eos_id: EosIds | None = None,
    pad_id: int | None = None,
    stop_sequences: Sequence[Sequence[int]] | None = None,
    processors: Processors = (),
    forced_prefix: IdLists | None = None,
    prefix_bias: float = 0.0,
    shortlist: Sequence[int] | ArrayLike | None = None,
    prompt_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    callback: Listener | None = None,
    return_eos: bool = True,
    return_prefix: bool = True,
    return_extras: bool = True,
    return_tree: bool = False,
    output_length: int | None = None,
    batch_size: int | None = None,
    prompt_cache: PromptCache | None = None,
    loop: Loop = "lax",
) -> Result:
    """Takes the likeliest token at each step. The arguments are as in `beam_search` and `Options`.

    Returns:
        A `Result` with one output per example, scored by its total log-probability.

    Example:
        >>> chances = jnp.array([[1.0, 0.0, 0.0], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
        >>> model = jb.from_closure(lambda ids, _: (jnp.log(chances)[ids[:, 0]], {}), {}, eos_id=0)
        >>> jb.greedy(model, [[1], [1, 2]], max_new_tokens=4).to_lists()
        [[[2, 0]], [[0]]]
    """
    return run(strategies.greedy(locals()))


@entry_point(strategies.sample)
def sample(
    model: Model,
    prompt: IdLists,
    *,
    max_new_tokens: Counts,
    prng_key: Array,
    num_decodes: int = 1,
    replace: bool = True,
    source: Any = None,
    min_new_tokens: Counts = 0,
    eos_id: EosIds | None = None,
    pad_id: int | None = None,
    stop_sequences: Sequence[Sequence[int]] | None = None,
    processors: Processors = (),
    forced_prefix: IdLists | None = None,
    prefix_bias: float = 0.0,
    shortlist: Sequence[int] | ArrayLike | None = None,
    prompt_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    callback: Listener | None = None,
    return_eos: bool = True,
    return_prefix: bool = True,
    return_extras: bool = True,
    return_tree: bool = False,
    output_length: int | None = None,
    batch_size: int | None = None,
    prompt_cache: PromptCache | None = None,
    loop: Loop = "lax",
) -> Result:
    """Draws outputs from the model. The shared arguments are as in `beam_search` and `Options`.

    Args:
        prng_key: One key, or one per example. An example's draws depend on the key and its inputs,
            not on its place in the batch. Equal examples get different draws.
        num_decodes: How many outputs to draw per example.
        replace: If false, the outputs are distinct: an exact sample without replacement, by
            stochastic beam search.

    Returns:
        A `Result`, ordered and scored by total log-probability. With `replace=False` it is in the
        order drawn, and `scores` are the perturbed totals.

    Example:
        >>> chances = jnp.array([[1.0, 0.0, 0.0], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
        >>> model = jb.from_closure(lambda ids, _: (jnp.log(chances)[ids[:, 0]], {}), {}, eos_id=0)
        >>> settings = {"max_new_tokens": 1, "num_decodes": 3, "replace": False}
        >>> result = jb.sample(model, [[1]], prng_key=jax.random.key(0), **settings)
        >>> sorted(result.to_lists()[0])
        [[0], [1], [2]]
    """
    return run(strategies.sample(locals()))


@entry_point(strategies.alternatives)
def alternatives(
    model: Model,
    prompt: IdLists,
    *,
    max_new_tokens: Counts,
    num_decodes: int = 5,
    min_prob: float = 0.0,
    num_beams: int = 1,
    brevity_penalty: float | BrevityPenaltyFn | None = None,
    rule: Rule | None = None,
    source: Any = None,
    min_new_tokens: Counts = 0,
    eos_id: EosIds | None = None,
    pad_id: int | None = None,
    stop_sequences: Sequence[Sequence[int]] | None = None,
    processors: Processors = (),
    forced_prefix: IdLists | None = None,
    prefix_bias: float = 0.0,
    shortlist: Sequence[int] | ArrayLike | None = None,
    prompt_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    callback: Listener | None = None,
    return_eos: bool = True,
    return_prefix: bool = True,
    return_extras: bool = True,
    return_tree: bool = False,
    output_length: int | None = None,
    batch_size: int | None = None,
    prompt_cache: PromptCache | None = None,
    loop: Loop = "lax",
) -> Result:
    """Completes each of the likeliest tokens after `forced_prefix`.

    The shared arguments are as in `beam_search` and `Options`.

    Args:
        num_decodes: How many tokens, other than EOS, to complete.
        min_prob: Tokens that are less likely than this are dropped.
        num_beams: Each is completed greedily, or with this many beams.
        brevity_penalty: As in `beam_search`. Giving it, or `rule`, asks for beam search.
        rule: `rules.transformers()`, the default, `rules.ctranslate2()` or `rules.flax()`.

    Returns:
        A `Result` in the order of those tokens, likeliest first.

    Example:
        >>> chances = jnp.array([[1.0, 0.0, 0.0], [0.1, 0.2, 0.7], [0.6, 0.3, 0.1]])
        >>> model = jb.from_closure(lambda ids, _: (jnp.log(chances)[ids[:, 0]], {}), {}, eos_id=0)
        >>> jb.alternatives(model, [[1]], num_decodes=2, max_new_tokens=4).to_lists()
        [[[2, 0], [1, 2, 0]]]
    """
    return run(strategies.alternatives(locals()))


@entry_point(strategies.decode)
def decode(
    model: Model,
    prompt: IdLists,
    strategy: Strategy,
    *,
    max_new_tokens: Counts,
    prng_key: Array | None = None,
    source: Any = None,
    min_new_tokens: Counts = 0,
    eos_id: EosIds | None = None,
    pad_id: int | None = None,
    stop_sequences: Sequence[Sequence[int]] | None = None,
    processors: Processors = (),
    forced_prefix: IdLists | None = None,
    prefix_bias: float = 0.0,
    shortlist: Sequence[int] | ArrayLike | None = None,
    prompt_mask: ArrayLike | None = None,
    source_mask: ArrayLike | None = None,
    callback: Listener | None = None,
    return_eos: bool = True,
    return_prefix: bool = True,
    return_extras: bool = True,
    return_tree: bool = False,
    output_length: int | None = None,
    batch_size: int | None = None,
    prompt_cache: PromptCache | None = None,
    loop: Loop = "lax",
) -> Result:
    """Runs a `Strategy` of your own. The shared arguments are as in `beam_search` and `Options`.

    Args:
        strategy: What chooses the beams of each step.
        prng_key: With a key, the strategy gets one for each example and step, as `frontier.key`.

    Returns:
        A `Result` of the hypotheses that `strategy.finish` gives.
    """
    return run(strategies.decode(locals()))
