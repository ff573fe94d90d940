"""The keywords of the searches, and their types."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.engine.callback import Listener
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.processors.base import Context
from jaxbeam.search.rule import Rule
from jaxbeam.search.strategy import Strategy

IdLists = Sequence[Sequence[int]] | ArrayLike
Counts = int | Sequence[int] | ArrayLike
EosIds = int | Sequence[int] | IdLists
Processors = Sequence[Callable[[Array, Context], Array]]
Loop = Literal["lax", "python"]


class Options(TypedDict, total=False):
    """The keywords that every search takes. An `Engine` takes them too, and its search's own.

    Attributes:
        max_new_tokens: Generated tokens at most, with EOS and forced prefix. It may be one number
            per example.
        output_length: The width of `Result.tokens`. Needed only if `max_new_tokens` is traced.
        min_new_tokens: Nothing ends until this many tokens exist. It may be one per example.
        source: What an encoder reads, or a decoder is conditioned on: lists of ids, or any pytree
            whose leaves lead with B. With it, `prompt` is the decoder's, start token included.
        prompt_mask: For a prompt array [B, P], true at real tokens. Padding may be on either side.
        source_mask: The same for a source that is an array of ids.
        eos_id: An id, a sequence of ids, or `()` for none. A list of lists or an array [B, E]
            gives each example its own. The default is the model's.
        pad_id: Fills `Result.tokens` past the end. The default is the model's, or 0.
        stop_sequences: Token sequences that end a hypothesis like EOS. The prompt matches none.
        processors: From `jaxbeam.processors`, or functions of `(scores, context)`.
        forced_prefix: For each example, the tokens that its output starts with. They score 0. An
            array is padded with -1, on either side.
        prefix_bias: In (0, 1), the prefix is favoured and not forced: while a hypothesis follows
            it, the next distribution is (1 - bias) × p + bias × onehot(next prefix token).
        shortlist: The only ids to decode over, besides EOS. Built-in models compute no others.
        callback: Called with a `TokenEvent` for each new token; returning true stops the example.
        return_eos: Whether results keep their EOS.
        return_prefix: Whether results keep the forced prefix.
        return_extras: Whether to record the model's extra outputs.
        return_tree: Whether to fill `Result.tree`.
        batch_size: How many examples to decode at a time, outside `jit`; the others wait for a
            free place. The default suits the device and the prompts.
        prompt_cache: A `PromptCache`, so that what a prompt shares with an earlier one, as in a
            chat, is not read again.
        loop: "python" runs without `jit`, so that closures and processors see real values.
    """

    max_new_tokens: Counts
    output_length: int | None
    min_new_tokens: Counts
    source: Any
    prompt_mask: ArrayLike | None
    source_mask: ArrayLike | None
    eos_id: EosIds | None
    pad_id: int | None
    stop_sequences: Sequence[Sequence[int]] | None
    processors: Processors
    forced_prefix: IdLists | Sequence[int] | None
    prefix_bias: float
    shortlist: Sequence[int] | ArrayLike | None
    callback: Listener | None
    return_eos: bool
    return_prefix: bool
    return_extras: bool
    return_tree: bool
    batch_size: int | None
    prompt_cache: PromptCache | None
    loop: Loop


class AnyKeywords(Options, total=False):
    """`Options`, and the keywords that some search has of its own."""

    num_beams: int
    num_decodes: int | None
    brevity_penalty: float | BrevityPenaltyFn | None
    coverage_penalty: float
    rule: Rule | None
    prng_key: Array | None
    num_groups: int
    diversity_penalty: float
    required_phrases: Sequence[IdLists] | None
    replace: bool
    min_prob: float
    strategy: Strategy
