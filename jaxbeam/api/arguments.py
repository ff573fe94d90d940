"""Turns the keywords that all searches share into a `Call`, and refuses those that do not fit."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxbeam.api.inputs import read_inputs
from jaxbeam.api.keys import as_key, example_keys
from jaxbeam.core import checks
from jaxbeam.core.arrays import is_debugging
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.model import checked_model
from jaxbeam.engine.call import Call
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.processors.bans import MinLength, Shortlist, right_aligned
from jaxbeam.processors.base import Processor, Stateless
from jaxbeam.processors.guide import Guide
from jaxbeam.processors.menu import Ending, Lister, ends_outputs
from jaxbeam.processors.prefix import Prefix
from jaxbeam.search.state import LEAST_STOPS, Search
from jaxbeam.search.strategy import Strategy

Arguments = Mapping[str, Any]
"""All arguments of an entry point by name, defaults included."""

_MOST_BEAM_TOKENS = 2**26  # The search alone keeps 16 bytes for each.


def make_call(given: Arguments, strategy: Strategy, last: Processor | None = None) -> Call:
    """Checks the shared keywords, and joins them with a strategy and a `last` processor of its."""
    traits = checked_model(given["model"]).traits
    limit, output_length = _limits(given, strategy.num_beams)
    host_limit = checks.known(limit)
    bounds = checks.Bounds(_count(given["prompt"]), None, output_length)
    bounds.check_rows("max_new_tokens", limit)
    prompt, source = read_inputs(
        traits,
        given["prompt"],
        given["prompt_mask"],
        given["source"],
        given["source_mask"],
        new_tokens=output_length if host_limit is None else host_limit,
    )

    eos_ids = read_eos_ids(traits.eos_id if given["eos_id"] is None else given["eos_id"])
    listed = () if given["stop_sequences"] is None else given["stop_sequences"]
    stops = checks.rounded(right_aligned("stop_sequences", listed), LEAST_STOPS, left=True)
    minimum = checks.integers("min_new_tokens", given["min_new_tokens"])
    shortlist, prefix = _shortlist(given["shortlist"]), _prefix(given)
    _check_lengths(bounds, minimum, limit, prefix)
    own = _processors(given["processors"])
    own = [
        x.for_search(bounds, minimum, limit) if isinstance(x, Lister | Guide) else x for x in own
    ]
    constraints, guide = [processor for processor in own if processor.constrains], guide_of(given)
    if not all(isinstance(x, Guide) for x in constraints):  # A guide heeds every kind of ending.
        has_stops = bool(len(stops) or (guide and guide.stops))
        _check_constraints(constraints, strategy, eos_ids, has_stops)
    if any(map(ends_outputs, own)):
        eos_ids = read_eos_ids(())
    if any(processor.constrains for processor in (*own, last) if processor):
        _check_free_step(prefix, limit)

    on_logits, on_log_probs = _around_softmax([MinLength(minimum), *own], strategy)
    on_logits = on_logits if shortlist is None else (Shortlist(shortlist), *on_logits)
    on_log_probs += tuple(filter(None, [prefix, last]))
    constrained = any(x.constrains for x in (*on_logits, *on_log_probs, strategy.tracker))
    # A constraint by itself always leaves a way to finish, but another ban may block that.
    bans = sum(x.may_ban for x in (*on_logits, *on_log_probs) if not isinstance(x, MinLength))
    may_be_blocked = constrained & ((bans > 1) | (minimum > 0))

    key = None if given.get("prng_key") is None else as_key(given["prng_key"], bounds.batch)
    pad_id = traits.pad_id if given["pad_id"] is None else given["pad_id"]
    search = Search(
        strategy,
        limit,
        eos_ids,
        stops,
        checks.integers("pad_id", pad_id, -(2**31)),
        prefix_lengths=np.int32(0) if prefix is None else prefix.forced_lengths(),
        return_eos=bool(given["return_eos"]),
        return_prefix=bool(given["return_prefix"]),
        may_fail=may_be_blocked | strategy.keeps_live_apart | strategy.tracker.constrains,
        coverage_penalty=_coverage(given.get("coverage_penalty", 0)),
        on_logits=tuple(on_logits),
        on_log_probs=on_log_probs,
        constrained=constrained,
        return_extras=bool(given["return_extras"]),
        key_impl=None if key is None else jax.random.key_impl(key),
    )
    call = Call(
        given["model"],
        search,
        prompt,
        source,
        None if key is None else example_keys(key, prompt, source),
        output_length,
        shortlist,
        **_how_to_run(given),
    )
    call.check(traits.vocab_size)
    return call


def guide_of(given: Arguments) -> Guide | None:
    """Returns the processor that stands for the constraints on the text, if there is one."""
    return next((x for x in _processors(given["processors"]) if isinstance(x, Guide)), None)


def read_eos_ids(eos_id: Any) -> Any:
    """Returns int32 [E], or [B, E] padded with -1."""
    nested = isinstance(eos_id, list | tuple) and any(
        isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in eos_id
    )
    if nested or getattr(eos_id, "ndim", 0) == 2:
        return checks.id_table("eos_id", eos_id)
    return checks.integers("eos_id", eos_id).reshape(-1)


def checked_loop(loop: str) -> str:
    """Returns `loop`, if it is one of the two."""
    if loop not in ("lax", "python"):
        raise ValueError(f"loop must be 'lax' or 'python', got {loop!r}.")
    return loop


def _count(prompt: Any) -> int:
    if isinstance(prompt, str) or not hasattr(prompt, "__len__"):
        raise TypeError(
            f"prompt must be a list of lists of token ids, got {type(prompt).__name__}."
        )
    return len(prompt)


def _how_to_run(given: Arguments) -> dict[str, Any]:
    callback, batch_size, loop = given["callback"], given["batch_size"], checked_loop(given["loop"])
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of a TokenEvent, got {callback!r}.")
    if not isinstance(prompt_cache := given["prompt_cache"], PromptCache | None):
        raise TypeError(f"prompt_cache must be a jaxbeam.PromptCache, got {prompt_cache!r}.")
    return {
        "prompt_cache": prompt_cache,
        "callback": callback,
        "return_tree": bool(given["return_tree"]),
        "batch_size": None if batch_size is None else checks.size("batch_size", batch_size),
        "loop": "python" if is_debugging() else loop,
    }


def _limits(given: Arguments, num_beams: int) -> tuple[Any, int]:
    """Returns each example's limit, and the static bound on them."""
    limit = checks.integers("max_new_tokens", given["max_new_tokens"], lowest=1)
    host = checks.known(limit)
    if given["output_length"] is not None:
        name, bound = "output_length", checks.size("output_length", given["output_length"])
    elif host is not None:
        name, bound = "max_new_tokens", int(host.max(initial=1))
    else:
        raise TypeError(
            "max_new_tokens is traced, but sets a shape. List it in static_argnames, or give "
            "output_length as its upper bound."
        )
    if host is not None and host.max(initial=0) > bound:
        raise ValueError(f"max_new_tokens ({host.max()}) is above output_length ({bound}).")
    if bound * num_beams > _MOST_BEAM_TOKENS:
        raise ValueError(
            f"{name} is {bound}, but the results of {num_beams} beams have room for at most "
            f"{_MOST_BEAM_TOKENS // num_beams} tokens each, so lower it."
        )
    return limit.clip(max=bound) if host is None else limit, bound


def _processors(listed: Any) -> list[Processor]:
    if not isinstance(listed, Sequence) or not all(map(callable, listed)):
        raise TypeError(
            "processors must be a list of processors or functions, such as [top_k(50)]."
        )
    return [x if isinstance(x, Processor) else Stateless(as_pytree(x)) for x in listed]


def _around_softmax(
    processors: list[Processor], strategy: Strategy
) -> tuple[tuple[Processor, ...], tuple[Processor, ...]]:
    """Splits the processors, in their order, into those before the softmax and those after it."""

    def may_be_first(processor: Processor) -> bool:
        return strategy.acts_on_logits and not (processor.compares_beams and strategy.ranks_beams)

    before = tuple(itertools.takewhile(may_be_first, processors))
    return before, tuple(processors[len(before) :])


def _shortlist(ids: Any) -> Any:
    if ids is None:
        return None
    shortlist = checks.integers("shortlist", ids)
    if shortlist.ndim != 1 or not shortlist.size:
        raise ValueError(
            f"shortlist must be one non-empty list of ids, got shape {shortlist.shape}."
        )
    return shortlist


def _coverage(penalty: Any) -> Any:
    weight = checks.not_negative("coverage_penalty", penalty)
    host = checks.known(weight)
    return None if host is not None and not host.any() else weight


def _prefix(given: Arguments) -> Prefix | None:
    bias = checks.floats(
        "prefix_bias", given["prefix_bias"], "in [0, 1)", lambda x: (x >= 0) & (x < 1)
    )
    is_biased = (host := checks.known(bias)) is None or host.any()
    if given["forced_prefix"] is None:
        if is_biased:
            raise ValueError("prefix_bias needs a forced_prefix to favour.")
        return None
    if is_biased and not given["return_prefix"]:
        raise ValueError(
            "return_prefix=False has no meaning with prefix_bias: results may leave the prefix."
        )
    table = checks.id_table("forced_prefix", given["forced_prefix"])
    return Prefix(checks.rounded(table, (16,)), bias)


def _known_prefix_lengths(prefix: Prefix | None) -> np.ndarray | None:
    table = None if prefix is None else checks.known(prefix.tokens)
    return None if table is None else (table >= 0).sum(1)


def _check_lengths(bounds: checks.Bounds, minimum: Any, limit: Any, prefix: Prefix | None) -> None:
    bounds.check_rows("min_new_tokens", minimum)
    if prefix is not None:
        bounds.check_rows("forced_prefix", prefix.tokens, ndim=1)
    most = checks.known(limit)
    needs = {
        "min_new_tokens": checks.known(minimum),
        "forced_prefix's length": _known_prefix_lengths(prefix),
    }
    for name, needed in needs.items():
        if needed is not None and np.any(
            needed > (bounds.max_new_tokens if most is None else most)
        ):
            raise ValueError(
                f"{name} ({needed}) is above max_new_tokens ({limit}). Raise max_new_tokens."
            )


def _check_constraints(
    constraints: list[Processor], strategy: Strategy, eos_ids: Any, has_stops: bool
) -> None:
    if has_stops:
        raise ValueError(
            "stop_sequences cannot be combined with choices or automaton: they would cut "
            "outputs short."
        )
    if not any(map(ends_outputs, constraints)):
        if not eos_ids.size:
            raise ValueError(
                "choices and automaton need an eos_id with which to end the output. Give one, or "
                "use choices(eos=False)."
            )
    elif len(constraints) > 1:
        raise ValueError(
            "choices(eos=False) cannot be combined with another constraint. To narrow it, chain "
            "its .only() and .excluding()."
        )
    elif cast(Lister, constraints[0]).ending is Ending.NESTED and not strategy.takes_nested_choices:
        raise ValueError(
            "An item of choices(eos=False) is the start of another, and nothing tells this search "
            "how likely it is to stop there. Use beam_search, or eos=True."
        )


def _check_free_step(prefix: Prefix | None, limit: Any) -> None:
    lengths, most = _known_prefix_lengths(prefix), checks.known(limit)
    if lengths is not None and most is not None and np.any(lengths == most):
        raise ValueError(
            "With alternatives, choices or automaton, forced_prefix must be shorter than "
            "max_new_tokens."
        )
