"""Translates axlearn's arguments into a search, and its result back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.adapters.closures import from_closure
from jaxbeam.api.arguments import checked_loop
from jaxbeam.api.keys import example_keys
from jaxbeam.axlearn import interop
from jaxbeam.axlearn.stopping import StopDecodingCondition
from jaxbeam.cache.tree import Cache
from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, arange, as_arrays, gather, repeat, take
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.mesh import with_automatic_axes
from jaxbeam.core.model import Model, Output, Tokens
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.result import Status
from jaxbeam.engine import traced
from jaxbeam.engine.compilation import Compiled, loop_mode
from jaxbeam.processors.prefix import Prefix
from jaxbeam.rules import axlearn as axlearn_rule
from jaxbeam.search import in_slot, loop, selectors
from jaxbeam.search.beam import Beam
from jaxbeam.search.reading import Prefilled
from jaxbeam.search.selectors import NEG_INF
from jaxbeam.search.state import Monitor, Request, Search, Sizes, State
from jaxbeam.search.step import advance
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


class Arguments(PyTree):
    """The arguments that both functions share."""

    model: Model
    inputs: Array  # [B, at most length + 1]
    time_step: Array  # [B]
    pad_id: Array
    num_decodes: int = static()
    length: int = static()

    @classmethod
    def of(
        cls,
        inputs: Any,
        time_step: Any,
        cache: Any,
        fn: TokensToScores,
        num_decodes: int,
        length: int | None,
        pad_id: int,
        axes: Any,
    ) -> "Arguments":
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
        if isinstance(axes, int) and axes == 0:
            axes = interop.batch_axes(cache)
        model = from_closure(_Broadcasting(interop.as_step(fn), len(inputs)), cache, axes)
        padding = checks.integers("pad_id", pad_id, -(2**31))
        return cls(
            model, inputs, time_step, padding, checks.size("num_decodes", num_decodes), length
        )

    def check_time_step(self, last: int) -> None:
        """Refuses a time step below 0 or above `last`, unless it is traced."""
        steps = checks.known(self.time_step)
        if steps is not None and not 0 <= steps.min() <= steps.max() <= last:
            raise ValueError(f"time_step must be an index from 0 to {last}, got {steps}.")

    def padded(self) -> Tokens:
        """Returns the inputs as [B, length + 1], and the length of the prompt within them."""
        widths = [(0, 0), (0, self.length + 1 - self.inputs.shape[1])]
        tokens = jnp.pad(self.inputs.astype(jnp.int32), widths, constant_values=self.pad_id)
        return Tokens(tokens, self.time_step.astype(jnp.int32) + 1)

    def decode(
        self,
        strategy: Strategy,
        eos_ids: Array,
        key: Array | None = None,
        first_scores: Array | None = None,
        **settings: Any,
    ) -> traced.Finished:
        """Runs the loop from the caller's cache, which has read each prompt but its last token.

        If it has read that too, `first_scores` [B, 1, V] are those of the token that follows.
        """
        prompt, batch = self.padded(), len(self.inputs)
        limit, no_stops = self.length + 1 - prompt.lengths, jnp.zeros((0, 1), jnp.int32)
        search = Search(
            strategy, limit, eos_ids, no_stops, self.pad_id, normalize=False, **settings
        )
        search, own = search.split(batch)
        request = Request(prompt, None, arange(batch), key, as_arrays(own))
        sizes = Sizes(self.length + 1, 0, self.length, self.length + 1)
        cache = self.model.init_cache(batch, sizes.length, None)
        cache = Cache.of(cache, self.model.cache_axes(cache), batch)
        if first_scores is None:
            filled = Prefilled(cache, prompt.lengths - 1, False)
        else:
            filled = Prefilled(cache, prompt.lengths, False, Output(first_scores))
        state = loop.first_state(self.model, search, request, sizes, filled)
        if first_scores is not None:
            by_beam = repeat(first_scores.astype(jnp.float32), self.num_decodes, axis=1)
            state = advance(search.join(state.settings), state, by_beam, {})
        return traced.run_to_end(self.model, search, state)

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


def run(fn: Callable[..., Any], mode: str, call: Arguments, *args: Any) -> Any:
    """Runs `beam_search` or `sample` as one compiled program, unless `mode` is "python"."""
    with loop_mode(checked_loop(mode)):
        return _program(jax.tree_util.Partial(fn), call, *args)


@Compiled
def _program(fn: Callable[..., Any], call: Arguments, *args: Any) -> Any:
    return with_automatic_axes(fn, call, *args, batch_like=call.inputs)


def beam_search(
    call: Arguments, eos_ids: Array, brevity: BrevityPenaltyFn, merger: tuple[Any, Any, Any] | None
) -> tuple[BeamSearchOutputs, traced.Finished]:
    """Returns the outputs, and the size of the vocabulary. `merger` is a merger's three methods."""
    prompt = call.padded()
    index = prompt.lengths[:, None] + arange(call.length, 2)
    rest = take(prompt.ids, index)
    is_gap = (rest == call.pad_id) | (index > call.length)
    prefix = Prefix(
        jnp.where(is_gap.astype(jnp.int32).cumsum(1) > 0, NO_TOKEN, rest), jnp.float32(0)
    )
    selector = selectors.Selector() if merger is None else selectors.Merging(*merger, prompt.ids)
    strategy = Beam(axlearn_rule(), selector, brevity, call.num_decodes, call.num_decodes)
    finished = call.decode(
        strategy, eos_ids, prefix_lengths=prefix.forced_lengths(), on_log_probs=(prefix,)
    )
    result = finished.result
    assert result.live is not None

    found = result.scores > NEG_INF
    sequences = jnp.where(found[..., None], call.after_prompt(prompt.ids[:, 1:], result.tokens), 0)
    broken = result.status == int(Status.NAN)
    scores, live_scores = (
        jnp.where(broken, jnp.nan, jnp.maximum(r.scores, NEG_INF)) for r in (result, result.live)
    )
    live_sequences = call.after_prompt(prompt.ids[:, 1:], result.live.tokens)
    outputs = BeamSearchOutputs(sequences, scores, live_sequences, live_scores)
    return outputs, finished.replace(result=None)


def sample(
    call: Arguments,
    condition: StopDecodingCondition,
    key: Array,
    prompt_scores: Array | None,
    first_scores: Array | None = None,
) -> SampleOutputs:
    """Returns the outputs; `prompt_scores` are the prompt's, `first_scores` as in `decode`."""
    prompt = call.padded()
    strategy, no_eos = in_slot.SampleInOrder(call.num_decodes), jnp.zeros(0, jnp.int32)
    result = call.decode(
        strategy,
        no_eos,
        example_keys(key, prompt, None),
        first_scores,
        key_impl=jax.random.key_impl(key),
        monitor=_Stopping(condition, call.length),
    ).result
    before = jnp.zeros((len(prompt.ids), call.length), jnp.float32)
    if prompt_scores is not None:
        before = before.at[:, : prompt_scores.shape[1]].set(prompt_scores.astype(jnp.float32))
    broken = (result.status == int(Status.NAN))[..., None] & (
        arange(call.length, 3) == result.lengths[..., None]
    )
    scores = jnp.where(broken, jnp.nan, result.token_log_probs)
    return SampleOutputs(
        call.after_prompt(prompt.ids[:, 1:], result.tokens), call.after_prompt(before, scores)
    )
