"""The keywords that every search takes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from jax.typing import ArrayLike

from jaxbeam.api.callback import Callback, TokenEvent
from jaxbeam.api.plan import Plan
from jaxbeam.api.prompts import as_request
from jaxbeam.core import checks
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.model import Model
from jaxbeam.processors.bans import MinLength, right_aligned
from jaxbeam.processors.base import Processor, Stateless
from jaxbeam.processors.prefix import Prefix
from jaxbeam.search.state import Search
from jaxbeam.search.strategy import Strategy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `beam_search`, `greedy`, `sample` and `alternatives`.

    Attributes:
        max_new_tokens: Generated tokens at most, with EOS and forced prefix. It may be one number
            per example.
        output_length: The width of `Result.tokens`. Needed only if `max_new_tokens` is traced.
        min_new_tokens: Nothing ends until this many tokens exist. It may be one per example.
        prompt_mask: For a prompt array [B, P], true at real tokens. Padding may be on either side.
        eos_id: An id, a sequence of ids, or `()` for none. A list of lists or an array [B, E]
            gives each example its own. The default is the model's.
        pad_id: Fills `Result.tokens` past the end. The default is the model's, or 0.
        stop_sequences: Token sequences that end a hypothesis like EOS. The prompt matches none.
        processors: From `jaxbeam.processors`, or functions of `(scores, context)`.
        forced_prefix: For each example, the tokens that its output starts with. They score 0.
        prefix_bias: In (0, 1), the prefix is favoured and not forced: while a hypothesis follows
            it, the next distribution is (1 - bias) × p + bias × onehot(next prefix token).
        shortlist: The only ids to decode over, besides EOS. Built-in models compute no others.
        callback: Called with a `TokenEvent` for each new token; returning true stops the example.
        return_eos: Whether results keep their EOS.
        return_prefix: Whether results keep the forced prefix.
        return_extras: Whether to record the model's extra outputs.
        return_tree: Whether to fill `Result.tree`.
        batch_size: How many examples to decode at a time; the others wait for a free place.
            For built-in models outside `jit`, where the default suits the device and prompts.
        loop: "python" runs without `jit`, so that closures and processors see real values.
    """

    max_new_tokens: ArrayLike | Sequence[int]
    output_length: int | None = None
    min_new_tokens: ArrayLike | Sequence[int] = 0
    prompt_mask: ArrayLike | None = None
    eos_id: Any = None
    pad_id: int | None = None
    stop_sequences: Sequence[Sequence[int]] | None = None
    processors: Sequence[Callable[..., Any]] = ()
    forced_prefix: Any = None
    prefix_bias: float = 0.0
    shortlist: ArrayLike | Sequence[int] | None = None
    callback: Callable[[TokenEvent], bool | None] | None = None
    return_eos: bool = True
    return_prefix: bool = True
    return_extras: bool = True
    return_tree: bool = False
    batch_size: int | None = None
    loop: Literal["lax", "python"] = "lax"


def make_plan(
    model: Model,
    prompt: Any,
    keywords: dict[str, Any],
    strategy: Strategy,
    *,
    acts_on_logits: bool = True,
    prng_key: Any = None,
    coverage_penalty: Any = None,
    last_processors: tuple[Processor, ...] = (),
) -> Plan:
    """Checks the shared `keywords`, and joins them with a strategy."""
    traits, options = checked_model(model).traits, _read(keywords)
    limit, width = _limits(options)
    eos_ids = as_eos_ids(traits.eos_id if options.eos_id is None else options.eos_id)
    stops = right_aligned(
        "stop_sequences", () if options.stop_sequences is None else options.stop_sequences
    )
    minimum = checks.integers("min_new_tokens", options.min_new_tokens)
    processors = [MinLength(minimum), *map(_as_processor, _listed(options.processors))]
    prefix = _prefix(options)

    batch = len(prompt) if hasattr(prompt, "__len__") else 0
    bounds = checks.Bounds(batch, None, width)
    bounds.check_rows("max_new_tokens", limit)
    bounds.check_rows("min_new_tokens", minimum)
    host_limit = checks.known(limit)
    request = as_request(
        traits, prompt, options.prompt_mask, width if host_limit is None else host_limit, prng_key
    )
    _check_lengths(bounds, minimum, limit, prefix)
    if constrained := any(processor.constrains for processor in processors):
        _check_constraint(eos_ids, stops)
    if constrained or last_processors:
        _check_free_step(prefix, limit)

    def is_early(processor: Processor) -> bool:
        return acts_on_logits and not (processor.survives_softmax and strategy.searches)

    search = Search(
        strategy,
        limit,
        eos_ids,
        stops,  # type: ignore[arg-type]
        checks.integers(
            "pad_id", traits.pad_id if options.pad_id is None else options.pad_id, -(2**31)
        ),
        width,
        on_logits=tuple(filter(is_early, processors)),
        on_log_probs=(
            *(p for p in processors if not is_early(p)),
            *filter(None, [prefix]),
            *last_processors,
        ),
        prefix=prefix,
        coverage_penalty=coverage_penalty,
        monitor=None if options.callback is None else Callback(options.callback),
        return_eos=options.return_eos,
        return_prefix=options.return_prefix,
        return_extras=options.return_extras,
        return_tree=options.return_tree,
    )
    shortlist = (
        None if options.shortlist is None else checks.integers("shortlist", options.shortlist)
    )
    if shortlist is not None and (shortlist.ndim != 1 or not shortlist.size):
        raise ValueError(
            f"shortlist must be one non-empty list of ids, got shape {shortlist.shape}."
        )
    return Plan(model, search, request, prompt, shortlist, options.batch_size, options.loop)


def checked_model(model: Any) -> Model:
    """Refuses anything that is not a model, and says how to make one."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a jaxbeam model, got {type(model).__name__}. Wrap it with from_linen, "
            "from_nnx, from_closure or from_function."
        )
    return model


def as_eos_ids(eos_id: Any) -> Any:
    """Returns int32 [E], or [B, E] padded with -1."""
    nested = isinstance(eos_id, list | tuple) and any(
        isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in eos_id
    )
    if nested or getattr(eos_id, "ndim", 0) == 2:
        return checks.id_table("eos_id", eos_id)
    return checks.integers("eos_id", eos_id).reshape(-1)


def _read(keywords: dict[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    for name in keywords.keys() - names:
        raise TypeError(
            f"This search has no keyword {name!r}. It takes its own and: {', '.join(names)}."
        )
    return Options(**keywords)


def _limits(options: Options) -> tuple[Any, int]:
    limit = checks.integers("max_new_tokens", options.max_new_tokens, lowest=1)
    host = checks.known(limit)
    if options.output_length is None:
        if host is None:
            raise TypeError(
                "max_new_tokens is traced, but sets a shape. List it in static_argnames, or give "
                "output_length as its upper bound."
            )
        return limit, int(host.max(initial=1))
    width = checks.size("output_length", options.output_length)
    if host is not None and host.max() > width:
        raise ValueError(f"max_new_tokens ({host.max()}) is above output_length ({width}).")
    return limit.clip(max=width), width


def _listed(processors: Any) -> Sequence[Any]:
    if not isinstance(processors, Sequence) or not all(map(callable, processors)):
        raise TypeError(
            "processors must be a list of processors or functions, such as [top_k(50)]."
        )
    return processors


def _as_processor(processor: Callable[..., Any]) -> Processor:
    return processor if isinstance(processor, Processor) else Stateless(as_pytree(processor))


def _prefix(options: Options) -> Prefix | None:
    bias = checks.floats(
        "prefix_bias", options.prefix_bias, "in [0, 1)", lambda x: (x >= 0) & (x < 1)
    )
    if options.forced_prefix is None:
        if checks.known(bias) != 0:
            raise ValueError("prefix_bias needs a forced_prefix to favour.")
        return None
    if not options.return_prefix and checks.known(bias) != 0:
        raise ValueError(
            "return_prefix=False has no meaning with prefix_bias: results may leave the prefix."
        )
    table = checks.id_table("forced_prefix", options.forced_prefix)
    if isinstance(table, np.ndarray):  # A new length within the same bucket compiles nothing.
        table = np.pad(table, [(0, 0), (0, 16 - table.shape[1] % 16)], constant_values=-1)
    return Prefix(table, bias)


def _known_prefix_lengths(prefix: Prefix | None) -> np.ndarray | None:
    table = None if prefix is None else checks.known(prefix.tokens)
    return None if table is None else (table >= 0).sum(1)


def _check_lengths(bounds: checks.Bounds, minimum: Any, limit: Any, prefix: Prefix | None) -> None:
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


def _check_constraint(eos_ids: Any, stops: np.ndarray) -> None:
    if len(stops):
        raise ValueError(
            "stop_sequences cannot be combined with choices or automaton: they would cut "
            "outputs short."
        )
    if not eos_ids.size:
        raise ValueError("choices and automaton need an eos_id with which to end the output.")


def _check_free_step(prefix: Prefix | None, limit: Any) -> None:
    lengths, most = _known_prefix_lengths(prefix), checks.known(limit)
    if lengths is not None and most is not None and np.any(lengths == most):
        raise ValueError(
            "With alternatives, choices or automaton, forced_prefix must be shorter than "
            "max_new_tokens."
        )
