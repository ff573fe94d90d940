"""The protocol between a search and a model."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import arange
from jaxbeam.core.pytree import PyTree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What a search needs to know about a model before it calls it. Every field has a default.

    Attributes:
        eos_id: The id, or ids, that end an output unless the search says otherwise.
        pad_id: What fills results past their end, unless the search says otherwise.
        vocab_size: The number of tokens. Logits past it are padding, and prompts must stay below
            it. With None, every logit is a token and prompts are not checked.
        max_length: The context: prompt and output together may not be longer.
        tokens_per_call: How many prompt tokens `extend` takes at once, where there is no `prefill`.
        predicts: `prefill` also returns the output after each prompt's last token, which saves
            the search one step.
        pads_left: `prefill` pads prompts on the left, and that padding takes slots of the cache.
            It is then given no more padding than it must have, and predicts only for short prompts.
        regroupable: Rows are independent and the model holds nothing of a particular example, so
            the engine may sort examples, add rows of padding and give a finished row away.
        takes_source: `init_cache` accepts a source.
        start_id: An encoder-decoder's first token. A search without `source=` then reads its
            prompt as the source.
        source_vocab_size: A source's token ids must stay below this.
        max_source_length: A source may not have more tokens than this.
        masks_source: The token sources of a batch may differ in length.
        pads_source: They may also be padded past the longest, so that more of them share a program.
        paged: Padding costs it next to nothing, and its examples share one pool of keys. The engine
            then rounds lengths up so far that few programs serve them all.
        resumes: It has a `resume`, and so can use a `PromptCache`.
        bake_weights: Outside `jit`, compile the weights into the loop as constants. With None, the
            engine does so in the background, once a loop has run long enough to repay it.
    """

    eos_id: Any = ()
    pad_id: int = 0
    vocab_size: int | None = None
    max_length: int | None = None
    tokens_per_call: int = 1
    predicts: bool = False
    pads_left: bool = False
    regroupable: bool = True
    takes_source: bool = False
    start_id: int | None = None
    source_vocab_size: int | None = None
    max_source_length: int | None = None
    masks_source: bool = True
    pads_source: bool = True
    paged: bool = False
    resumes: bool = False
    bake_weights: bool | None = None

    def __post_init__(self) -> None:
        ids = checks.integers("eos_id", () if self.eos_id is None else self.eos_id)
        if ids.ndim > 1:
            raise ValueError("A model has one list of EOS ids. Give each example's to the search.")
        object.__setattr__(self, "eos_id", tuple(np.ravel(ids).tolist()))
        object.__setattr__(self, "takes_source", self.takes_source or self.start_id is not None)


class Tokens(PyTree):
    """A batch of token sequences, padded on the right.

    Attributes:
        ids: [B, P].
        lengths: [B]. How many ids of each row are real.
    """

    ids: Array
    lengths: Array

    @property
    def mask(self) -> Array:
        """Returns [B, P], true for real tokens."""
        return arange(self.ids.shape[1], 2) < self.lengths[:, None]


class Output(PyTree):
    """What a model says after each of t tokens.

    Attributes:
        logits: [rows, t, V]. Log-probabilities serve too.
        extras: Arrays [rows, t, ...] that come back in `Result.extras`. The extra "attention",
            [rows, t, source], is what `coverage_penalty` reads.
    """

    logits: Array
    extras: dict[str, Array] = dataclasses.field(default_factory=dict)


class Model(PyTree):
    """A pytree of weights that can make a cache, and extend it by some tokens.

    A subclass lists its weights as fields, and defines `init_cache` and `extend`. It may set
    `traits`, as a class attribute or a `static()` field. The other methods are optional.
    """

    def init_cache(self, batch: int, length: int, source: Any) -> Any:
        """Returns the state of `batch` examples before any token, for up to `length` tokens.

        An encoder runs here. `source` is None, `Tokens` for ids, or the caller's own pytree.
        """
        raise NotImplementedError(f"{type(self).__name__} must define init_cache.")

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        """Reads `tokens` [rows, t], and returns the output after each and the new cache.

        There are B rows for the prompt, then B × K. The cache must keep its shapes and dtypes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define extend.")

    def prefill(self, prompt: Tokens, cache: Any) -> tuple[Output | None, Any] | None:
        """Reads prompts of different lengths, 0 included, into a new cache in one pass.

        A model that can do so must also take any number of tokens in `extend`.

        Returns:
            The output [B, 1, V] after each last token if `traits.predicts`, else None; and the
            cache. By default just None, and the search reads prompts through `extend`.
        """
        return None

    def resume(self, prompt: Tokens, cache: Any, shared: Array) -> tuple[Output | None, Any]:
        """Returns what `prefill` does, from a cache that is new or holds other prompts.

        Those have their first `shared` [B] tokens in common with these, which need no reading.
        """
        raise NotImplementedError(f"{type(self).__name__} says that it resumes: define resume.")

    def cache_axes(self, cache: Any) -> Any:
        """Returns the cache's batch axes as a prefix tree, as in `from_closure`. By default, 0."""
        return 0

    def with_shortlist(self, ids: Array) -> "Model":
        """Returns a model that need only get the logits of `ids` [M] right. By default, itself."""
        return self

    def with_pages(self, num_beams: int) -> "Model":
        """Returns a model for searches outside `jit` that may be `paged`. By default, itself."""
        return self

    def with_constants(self, constant: Callable[..., Array], rows: int) -> "Model":
        """Returns the model with `constant` applied to each weight worth baking. By default, all.

        `constant` may also be given a dtype to convert to. The loop has this many `rows`.
        """
        return jax.tree.map(constant, self)

    traits = Traits()


def checked_model(model: Any) -> Model:
    """Returns `model`, or says how to make one of it."""
    if not isinstance(model, Model):
        raise TypeError(
            f"model must be a jaxbeam model, got {type(model).__name__}. Wrap it with from_linen, "
            "from_nnx, from_apply, from_closure or from_function."
        )
    return model


def padded_source(source: Tokens, traits: Traits) -> Array:
    """Returns a source's ids [B, S] as a user's encoder expects them, filled with `pad_id`."""
    # One that is given the mask need not be shown padding that is no token.
    is_token = 0 <= traits.pad_id < (traits.vocab_size or 2**31)
    padding = traits.pad_id if is_token or not traits.pads_source else 0
    return jnp.where(source.mask, source.ids, padding)


def real_logits(model: Model, output: Output) -> Array:
    """Returns the logits in float32, without a padded vocabulary's padding."""
    vocab_size, columns = model.traits.vocab_size, output.logits.shape[-1]
    if vocab_size is not None and vocab_size > columns:
        raise ValueError(f"vocab_size is {vocab_size}, but the model gives only {columns} logits.")
    return output.logits[..., :vocab_size].astype(jnp.float32)
