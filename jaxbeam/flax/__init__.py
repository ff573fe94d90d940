"""Adapters for Flax modules, and beam-aware attention. Flax is imported only when they are used."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxbeam.core.model import Model, Traits


def from_linen(
    module: Any,
    variables: Mapping[str, Any],
    *,
    call: str | Callable[..., Any] | None = None,
    encode: str | Callable[..., Any] | None = None,
    embed: str | Callable[..., Any] | None = None,
    aliases: Mapping[str, str] | None = None,
    rngs: Mapping[str, Any] | None = None,
    start_id: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
    prefill_chunk: int = 1,
    **constants: Any,
) -> Model:
    """Makes a model from a Linen module that maps tokens [rows, t] to logits [rows, t, V].

    The "cache" collection is allocated for each search, and its batch axes are found. A copy of
    the module is used, with its `decode` and `deterministic` fields set, or those of its `config`.
    A module that keeps no cache reads the whole sequence at each step.

    A parameter with one of these exact names gets that input: `positions` [rows, t], `decode=True`,
    `deterministic=True`, `train=False` (or `training`, `is_training`), the search's `source` with a
    row for each row, and for a source of ids `source_mask` [rows, S] (or `src_mask`, `memory_mask`,
    `encoder_mask`, and in the encoder `mask`). Any other is refused where its default might be
    wrong, until `aliases` or a constant settles it.

    Args:
        module: The module.
        variables: Its variables, as from `module.init`.
        call: The decoder: a method's name, or a function `(module, tokens, ...)`. The default is
            `__call__`, or with `encode` the method `decode`, whose second input is the encoding.
        encode: The encoder: a method's name, or a function `(module, source, ...)`.
        embed: For soft prompts: the name of a method or layer, or a function `(module, tokens)`,
            that returns embeddings [rows, t, width]. `call` then takes embeddings, and the source,
            or what `encode` makes of it, is embeddings that precede the prompt's.
        aliases: Other names for the inputs above, such as `{"position_ids": "positions"}`.
        rngs: Keys for the module's random streams, the same at each step. They are needed only if
            the logits depend on them.
        start_id: The decoder's first token. With it, a search without `source` reads its prompt as
            the source.
        eos_id: The id, or ids, that end an output unless the search says otherwise.
        pad_id: What fills results past their end, and pads a source of ids.
        vocab_size: The real size of a padded vocabulary. Prompts with larger ids are refused.
        max_length: The model's context. A search that needs more is refused.
        prefill_chunk: How many prompt tokens the module can take per call. A module whose only
            state is attention layers and counters reads its prompt in one pass without this.
        **constants: More keywords for the module's methods.

    Returns:
        The model: a pytree of the variables, so that new weights compile nothing.

    Example:
        >>> import flax.linen as nn
        >>> module = nn.Embed(5, 5)  # Row i holds the logits that follow token i.
        >>> variables = {"params": {"embedding": jnp.roll(jnp.eye(5), 1, axis=1)}}
        >>> jb.greedy(jb.from_linen(module, variables), [[1]], max_new_tokens=3).to_lists()
        [[[2, 3, 4]]]
    """
    from jaxbeam.flax import adapter, linen_adapter

    return adapter.adapt(
        linen_adapter.framework(module, variables, rngs),
        adapter.Calls.of(call, encode, embed, aliases, constants),
        Traits(
            start_id=start_id,
            eos_id=eos_id,
            pad_id=pad_id,
            vocab_size=vocab_size,
            max_length=max_length,
        ),
        prefill_chunk,
    )


def from_nnx(
    module: Any,
    *,
    cache_filter: Any = None,
    init_cache: Callable[[Any, int, int], None] | None = None,
    call: str | Callable[..., Any] | None = None,
    encode: str | Callable[..., Any] | None = None,
    embed: str | Callable[..., Any] | None = None,
    aliases: Mapping[str, str] | None = None,
    start_id: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
    prefill_chunk: int = 1,
    **constants: Any,
) -> Model:
    """Makes a model from an NNX module that maps tokens [rows, t] to logits [rows, t, V].

    A copy of the module is used, in evaluation mode. Its attention layers get their caches, stacked
    layers too. A module that keeps no cache reads the whole sequence at each step. Its inputs, and
    the keywords not listed here, are as in `from_linen`.

    Args:
        module: The module, which is not changed.
        cache_filter: The variables that change from step to step. By default, all that are not
            parameters, batch statistics or random state.
        init_cache: A function `(module, batch_size, max_length)` that allocates any other state.
            By default, each submodule's own `init_cache` is called, with `batch_size` (or `batch`),
            `max_length` (or `max_len`, `length`) and `input_shape`, as far as it names them.

    Returns:
        The model: a pytree of the module's variables as they are now.
    """
    from jaxbeam.flax import adapter, nnx_adapter

    return adapter.adapt(
        nnx_adapter.framework(module, cache_filter, init_cache),
        adapter.Calls.of(call, encode, embed, aliases, constants),
        Traits(
            start_id=start_id,
            eos_id=eos_id,
            pad_id=pad_id,
            vocab_size=vocab_size,
            max_length=max_length,
        ),
        prefill_chunk,
    )
