"""Translates axlearn's arguments into a search, and its result back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam import rules
from jaxbeam.api.closures import Closure, flatten_axes
from jaxbeam.api.compilation import compiled, loop_mode, with_automatic_axes
from jaxbeam.api.prompts import example_keys
from jaxbeam.axlearn.stopping import StopDecodingCondition
from jaxbeam.core import cache as caches
from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, arange, gather, repeat, take
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.functions import Constant, as_pytree
from jaxbeam.core.model import Prompt, Traits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.result import Result, Status
from jaxbeam.processors.prefix import Prefix
from jaxbeam.search import in_slot, loop, selectors, trace_back
from jaxbeam.search.beam import Beam
from jaxbeam.search.selectors import NEG_INF
from jaxbeam.search.state import Monitor, Request, Search, State
from jaxbeam.search.strategy import Strategy

TokensToScores = Callable[[Array, Any], tuple[Array, Any]]


class BeamSearchOutputs(PyTree):
    """Finished and live beams, best first. Sequences leave out the first prompt token."""

    sequences: Array  # [B, N, max_decode_len], each ending with EOS
    scores: Array  # [B, N], with the brevity penalty; NEG_INF for an empty slot
    live_sequences: Array  # [B, N, max_decode_len]
    live_scores: Array  # [B, N], without it


class SampleOutputs(PyTree):
    """Samples, without the first prompt token, and the model's score for each token."""

    sequences: Array  # [B, N, max_decode_len]
    token_scores: Array  # [B, N, max_decode_len]


class Call(PyTree):
    """The arguments that both functions share."""

    model: Closure
    inputs: Array  # [B, at most length + 1]
    time_step: Array  # [B]
    pad_id: Array
    width: int = static()
    length: int = static()

    @classmethod
    def of(
        cls,
        inputs: Any,
        time_step: Any,
        cache: Any,
        fn: TokensToScores,
        width: int,
        length: int | None,
        pad_id: int,
        axes: Any,
    ) -> "Call":
        inputs, time_step = (
            x if hasattr(x, "shape") else np.asarray(x) for x in (inputs, time_step)
        )
        if inputs.ndim != 2 or not inputs.size or time_step.shape != inputs.shape[:1]:
            raise ValueError(
                "inputs must be [B, length], not empty, and time_step [B]; got "
                f"{inputs.shape} and {time_step.shape}."
            )
        length = checks.size("max_decode_len", inputs.shape[1] if length is None else length)
        if inputs.shape[1] > length + 1:
            raise ValueError(
                f"inputs has {inputs.shape[1]} columns. Raise max_decode_len ({length}) to "
                "hold them."
            )
        steps = checks.known(time_step)
        if steps is not None and not 0 <= steps.min() <= steps.max() < inputs.shape[1]:
            raise ValueError(
                f"time_step must index the {inputs.shape[1]} columns of inputs, got {steps}."
            )
        model = Closure(
            _Broadcasting(as_pytree(fn), len(inputs)), cache, flatten_axes(axes), Traits()
        )
        padding = checks.integers("pad_id", pad_id, -(2**31))
        return cls(model, inputs, time_step, padding, checks.size("num_decodes", width), length)

    def padded(self) -> Prompt:
        """Returns the inputs as [B, length + 1], and the length of the prompt within them."""
        widths = [(0, 0), (0, self.length + 1 - self.inputs.shape[1])]
        tokens = jnp.pad(self.inputs.astype(jnp.int32), widths, constant_values=self.pad_id)
        return Prompt(tokens, self.time_step.astype(jnp.int32) + 1)

    def decode(
        self, strategy: Strategy, eos_ids: Array, key: Array | None = None, **settings: Any
    ) -> tuple[Result, int]:
        """Runs the engine, and returns its result and the size of the vocabulary."""
        prompt = self.padded()
        limit, no_stops = self.length + 1 - prompt.lengths, jnp.zeros((0, 1), jnp.int32)
        search = Search(
            strategy,
            limit,
            eos_ids,
            no_stops,
            self.pad_id,
            self.length,
            normalize=False,
            **settings,
        )
        request = Request(prompt, None, arange(len(limit)), key)
        state = loop.resume(
            self.model, search, request, self.model.cache, prompt.lengths, self.length
        )
        state = loop.run(self.model, search, state.replace(cache=caches.grow_fully(state.cache)))
        return trace_back.finish(search, state), state.vocab_size

    def after_prompt(self, before: Array, generated: Array) -> Array:
        """Returns [B, N, length]: `before` [B, length] within the prompt, then `generated`."""
        offset = arange(self.length, 3) - self.time_step.astype(jnp.int32)[:, None, None]
        return jnp.where(offset < 0, before[:, None], gather(generated, offset))


class _Broadcasting(PyTree):
    """For one example, axlearn's broadcasting lets a closure return one row for all beams."""

    fn: TokensToScores
    batch: int = static()

    def __call__(self, tokens: Array, cache: Any) -> Any:
        returned = self.fn(tokens, cache)
        if (
            self.batch == 1
            and isinstance(returned, tuple)
            and jnp.shape(returned[0]) == (len(tokens),)
        ):
            return repeat(returned[0][None], len(tokens)), *returned[1:]
        return returned


class _Stopping(Monitor):
    status = Status.STOP_SEQUENCE

    condition: StopDecodingCondition
    length: int = static()

    def __call__(self, state: State, stepped: Array) -> Array:
        sequences = state.history[..., : self.length + 1]
        return self.condition(
            index=state.lengths - 1, sequences=sequences, prefix_len=state.lengths - state.step
        )


def run(fn: Callable[..., Any], mode: str, call: Call, *args: Any) -> Any:
    """Runs `beam_search` or `sample` as one compiled program, unless `mode` is "python"."""
    with loop_mode(mode):
        return _program(jax.tree_util.Partial(fn), call, *args)


@compiled
def _program(fn: Callable[..., Any], call: Call, *args: Any) -> Any:
    return with_automatic_axes(fn, call, *args, batch_like=call.inputs)


def beam_search(
    call: Call, eos_ids: Array, brevity: BrevityPenaltyFn, merger: Constant | None
) -> tuple[BeamSearchOutputs, Array]:
    """Returns the outputs, and an empty array [B, 0, V] that tells V."""
    prompt = call.padded()
    index = prompt.lengths[:, None] + arange(call.length, 2)
    rest = take(prompt.tokens, index)
    is_gap = (rest == call.pad_id) | (index > call.length)
    prefix = Prefix(
        jnp.where(is_gap.astype(jnp.int32).cumsum(1) > 0, NO_TOKEN, rest), jnp.float32(0)
    )
    selector = selectors.Selector() if merger is None else selectors.Merging(merger, prompt.tokens)
    strategy = Beam(rules.axlearn(), selector, brevity, call.width, call.width)
    result, vocab_size = call.decode(strategy, eos_ids, prefix=prefix, on_log_probs=(prefix,))
    assert result.live is not None

    found = result.scores > NEG_INF
    sequences = jnp.where(
        found[..., None], call.after_prompt(prompt.tokens[:, 1:], result.tokens), 0
    )
    broken = result.status == int(Status.NAN)
    scores, live_scores = (
        jnp.where(broken, jnp.nan, jnp.maximum(r.scores, NEG_INF)) for r in (result, result.live)
    )
    live_sequences = call.after_prompt(prompt.tokens[:, 1:], result.live.tokens)
    return BeamSearchOutputs(sequences, scores, live_sequences, live_scores), jnp.zeros(
        (len(scores), 0, vocab_size)
    )


def sample(
    call: Call, condition: StopDecodingCondition, key: Array, prompt_scores: Array | None
) -> SampleOutputs:
    """Returns the outputs; `prompt_scores` are those of the prompt's tokens."""
    prompt = call.padded()
    strategy, no_eos = in_slot.SampleInOrder(call.width), jnp.zeros(0, jnp.int32)
    result, _ = call.decode(
        strategy, no_eos, example_keys(key, prompt), monitor=_Stopping(condition, call.length)
    )
    before = jnp.zeros((len(prompt.tokens), call.length), jnp.float32)
    if prompt_scores is not None:
        before = before.at[:, : prompt_scores.shape[1]].set(prompt_scores.astype(jnp.float32))
    broken = (result.status == int(Status.NAN))[..., None] & (
        arange(call.length, 3) == result.lengths[..., None]
    )
    scores = jnp.where(broken, jnp.nan, result.token_log_probs)
    return SampleOutputs(
        call.after_prompt(prompt.tokens[:, 1:], result.tokens), call.after_prompt(before, scores)
    )
