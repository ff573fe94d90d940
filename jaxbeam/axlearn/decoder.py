"""axlearn's `DecodingLayer`: prefill and decode, for an object with its decoder methods."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.api.keys import as_key
from jaxbeam.axlearn import decoding, interop, translation
from jaxbeam.axlearn.logit_modifiers import LogitsToLogitsFn, chain
from jaxbeam.cache.tree import probe_axes
from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import repeat, take
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.pytree import PyTree


def log_probs_from_logits(logits: Array, logits_modifier: LogitsToLogitsFn | None = None) -> Array:
    """Returns the log-softmax of `logits` [..., V] in at least float32, then modified."""
    log_probs = topk.log_softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
    return log_probs if logits_modifier is None else logits_modifier(log_probs)


class BaseDecoder(Protocol):
    """What `DecodingLayer` decodes from. `sample_decode` also reads its `prng_key`."""

    def prefill_states(
        self,
        *,
        time_step: Array,
        input_batch: dict[str, Any],
        cross_attention_data: Array | None = None,
        cross_attention_logit_biases: Array | None = None,
    ) -> tuple[Any, dict[str, Array]]:
        """Reads the first `time_step` [B] tokens of `input_batch["input_ids"]`.

        Returns the states, with `states["time_step"]` [B], and `{"logits": [B, 1, V]}` for the
        next token. Logits for every position will do too.
        """

    def extend_step(
        self,
        *,
        cached_states: Any,
        input_batch: dict[str, Any],
        cross_attention_data: Array | None = None,
        cross_attention_logit_biases: Array | None = None,
    ) -> tuple[Any, dict[str, Array]]:
        """Reads `input_batch["input_ids"]` [rows, 1]; returns states and logits [rows, 1, V]."""


class _Step(PyTree):
    """`extend_step` as a `tokens_to_scores` closure."""

    extend_step: Callable[..., Any]
    data: Array | None  # [rows, source, hidden]
    biases: Array | None  # [rows, heads or 1, target or 1, source]
    modifier: LogitsToLogitsFn | None

    def __call__(self, tokens: Array, states: Any) -> tuple[Array, Any]:
        biases = self.biases
        if biases is not None:
            now = states["time_step"][:, None, None, None]
            biases = jnp.take_along_axis(biases, now, axis=2, mode="clip")
        states, outputs = self.extend_step(
            cached_states=states,
            input_batch={"input_ids": tokens},
            cross_attention_data=self.data,
            cross_attention_logit_biases=biases,
        )
        if outputs["logits"].ndim != 3:
            raise ValueError(
                f"extend_step must return logits [rows, 1, V], got {outputs['logits'].shape}."
            )
        return log_probs_from_logits(outputs["logits"][:, -1], self.modifier), states


class _AfterFirstToken(PyTree):
    """A stop condition as axlearn's layer applies it: the first new token counts as prefix."""

    condition: decoding.StopDecodingCondition

    def __call__(self, *, index: Array, sequences: Array, prefix_len: Array) -> Array:
        stops = self.condition(index=index, sequences=sequences, prefix_len=prefix_len + 1)
        return stops & (index > prefix_len)[:, None]


class DecodingLayer:
    """Beam search and sampling for a `BaseDecoder`, such as axlearn's `Decoder`.

    The states of an axlearn module are laid out as `beam_search_decode` expects. For any other
    decoder, their batch axes are found by tracing `prefill_states` at a second batch size, so
    stacked layers work. `cache_axes`, as in `from_closure`, gives them instead.
    """

    def __init__(
        self,
        decoder: BaseDecoder,
        pad_token_id: int = 0,
        eos_token_id: int = 1,
        *,
        cache_axes: Any = "infer",
    ) -> None:
        self.decoder = decoder
        self.pad_token_id = pad_token_id
        self.eos_token_id = eos_token_id
        self.cache_axes = cache_axes

    @classmethod
    def default_config(cls) -> Any:
        """Returns an axlearn config for the `decoding` field of a `Decoder`'s. Needs axlearn."""
        return importlib.import_module("axlearn.common.config").config_for_class(cls)

    def beam_search_decode(
        self,
        *,
        input_batch: dict[str, Any],
        max_sequence_length: int,
        num_decodes: int,
        cross_attention_data: Array | None = None,
        cross_attention_logit_biases: Array | None = None,
        brevity_penalty: decoding.BrevityPenaltyFn | None = None,
    ) -> decoding.BeamSearchOutputs:
        """Continues `input_batch["prefix"]` [B, at most max_sequence_length] by beam search.

        Each prefix starts with a prompt token and is padded on the right. `cross_attention_data`
        is [B, source, hidden]; the biases are [B, target or 1, source], or have a heads axis.

        Returns:
            The finished and the live beams, with their scores.
        """
        inputs, time_step = self._inputs(input_batch, max_sequence_length)
        cross = (cross_attention_data, cross_attention_logit_biases)
        step = self._tokens_to_scores(num_decodes, *cross)
        states, axes, _ = self._prefill({**input_batch, "input_ids": inputs}, time_step, *cross)
        return decoding.beam_search_decode(
            inputs=inputs,
            time_step=time_step,
            cache=states,
            tokens_to_scores=step,
            eos_id=self.eos_token_id,
            num_decodes=num_decodes,
            brevity_penalty=brevity_penalty,
            pad_id=self.pad_token_id,
            cache_axes=axes,
        )

    def sample_decode(
        self,
        *,
        input_batch: dict[str, Any],
        max_sequence_length: int,
        num_decodes: int,
        cross_attention_data: Array | None = None,
        cross_attention_logit_biases: Array | None = None,
        logits_modifier: LogitsToLogitsFn | Any = None,
        stop_decoding_condition: decoding.StopDecodingCondition | None = None,
    ) -> decoding.SampleOutputs:
        """Continues the prefix by sampling, until EOS or `stop_decoding_condition`.

        `logits_modifier`, a function or an axlearn config of one, acts on log-probabilities. As in
        axlearn, the prefix's tokens score 0, and stop conditions count the first new token as part
        of the prefix: no sample stops there.

        Returns:
            The samples, and each token's score.
        """
        inputs, time_step = self._inputs(input_batch, max_sequence_length)
        cross = (cross_attention_data, cross_attention_logit_biases)
        modifier = None if logits_modifier is None else chain(logits_modifier)
        step = self._tokens_to_scores(num_decodes, *cross, modifier)
        batch = {**input_batch, "input_ids": inputs}
        states, axes, outputs = self._prefill(batch, time_step + 1, *cross)
        logits = outputs["logits"]
        if logits.ndim != 3 or logits.shape[1] not in (1, max_sequence_length):
            raise ValueError(f"prefill_states must return logits [B, 1, V], got {logits.shape}.")
        if logits.shape[1] > 1:
            logits = take(logits, time_step[:, None])
        if stop_decoding_condition is None:
            checks.ids_below("eos_token_id", self.eos_token_id, logits.shape[-1])
            stop_decoding_condition = decoding.StopOnSubsequence([[self.eos_token_id]])
        call = translation.Arguments.of(
            inputs, time_step, states, step, num_decodes, None, self.pad_token_id, axes
        )
        condition = _AfterFirstToken(as_pytree(stop_decoding_condition))
        key = as_key(self.decoder.prng_key, len(inputs))  # type: ignore[attr-defined]
        first_scores = log_probs_from_logits(logits, modifier)
        return translation.run(translation.sample, "lax", call, condition, key, None, first_scores)

    def _prefill(
        self, batch: dict[str, Any], count: Array, data: Array | None, biases: Array | None
    ) -> tuple[Any, Any, dict[str, Array]]:
        """Reads `count` [B] tokens. Returns the states, their batch axes, and the outputs."""
        keywords: dict[str, Any] = {
            "time_step": count,
            "input_batch": batch,
            "cross_attention_data": data,
            "cross_attention_logit_biases": biases,
        }
        states, outputs = self.decoder.prefill_states(**keywords)
        axes = self._infer_axes(states, keywords) if self.cache_axes == "infer" else self.cache_axes
        return states, axes, outputs

    def _tokens_to_scores(
        self,
        num_decodes: int,
        data: Array | None,
        biases: Array | None,
        modifier: LogitsToLogitsFn | None = None,
    ) -> translation.TokensToScores:
        width = checks.size("num_decodes", num_decodes)
        if biases is not None and biases.ndim == 3:
            biases = biases[:, None]
        data, biases = jax.tree.map(lambda x: repeat(x, width), (data, biases))
        return _Step(self._extend_step(), data, biases, modifier)

    def _extend_step(self) -> Callable[..., Any]:
        if jax.tree_util.all_leaves([self.decoder]):
            return as_pytree(self.decoder.extend_step)
        return jax.tree_util.Partial(type(self.decoder).extend_step, self.decoder)

    def _inputs(self, input_batch: dict[str, Any], length: int) -> tuple[Array, Array]:
        """Returns the prefix padded to [B, length], and the index [B] of its last token."""
        length = checks.size("max_sequence_length", length)
        if "prefix" not in input_batch:
            raise ValueError(
                f'input_batch needs the key "prefix", [B, length]; it has {list(input_batch)}.'
            )
        prefix = jnp.asarray(input_batch["prefix"])
        if prefix.ndim != 2 or not prefix.size:
            raise ValueError(
                f'input_batch["prefix"] must be [B, length] and not empty, got {prefix.shape}.'
            )
        if prefix.shape[1] > length:
            raise ValueError(
                f"The prefix has {prefix.shape[1]} columns, more than max_sequence_length "
                f"({length}). "
                "Raise max_sequence_length."
            )
        widths = [(0, 0), (0, length - prefix.shape[1])]
        inputs = jnp.pad(prefix, widths, constant_values=self.pad_token_id)
        return inputs, decoding.infer_initial_time_step(inputs, pad_id=self.pad_token_id)

    def _infer_axes(self, states: Any, keywords: dict[str, Any]) -> Any:
        batch = len(keywords["time_step"])
        shapes = [jnp.shape(x) for x in jax.tree.leaves(states) if jnp.ndim(x)]
        is_plain = all(shape[0] == batch and batch not in shape[1:] for shape in shapes)
        if is_plain or interop.module_context() is not None:
            return 0

        def one_more(x: Any) -> Any:
            return jnp.concatenate([x, x[:1]]) if getattr(x, "shape", ())[:1] == (batch,) else x

        # A decoder that is tied to one batch size cannot be traced at another; axlearn assumes 0.
        with contextlib.suppress(TypeError, ValueError, AssertionError):
            larger = jax.eval_shape(
                lambda: self.decoder.prefill_states(**jax.tree.map(one_more, keywords))[0]
            )
            return probe_axes(jax.eval_shape(lambda: states), larger)
        return 0
