"""axlearn's `DecodingLayer`: prefill and decode, for an object with its decoder methods."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.axlearn import decoding
from jaxbeam.axlearn.logit_modifiers import LogitsToLogitsFn, chain
from jaxbeam.cache.tree import probe_axes
from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import arange, gather, repeat
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.pytree import PyTree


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

        Returns the states, with `states["time_step"]` [B], and `{"logits": [B, 1, V]}`.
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
    modifier: LogitsToLogitsFn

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
        return self.scores(outputs["logits"][:, -1]), states

    def scores(self, logits: Array) -> Array:
        return self.modifier(topk.log_softmax(logits.astype(jnp.float32)))


class DecodingLayer:
    """Beam search and sampling for a `BaseDecoder`.

    The states' batch axes are found by tracing `prefill_states` at a second batch size, so stacked
    layers work. `cache_axes`, as in `from_closure`, gives them instead.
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
        cross = (cross_attention_data, cross_attention_logit_biases)
        arguments, _ = self._prefill(input_batch, max_sequence_length, num_decodes, *cross, chain())
        return decoding.beam_search_decode(
            **arguments, eos_id=self.eos_token_id, brevity_penalty=brevity_penalty
        )

    def sample_decode(
        self,
        *,
        input_batch: dict[str, Any],
        max_sequence_length: int,
        num_decodes: int,
        cross_attention_data: Array | None = None,
        cross_attention_logit_biases: Array | None = None,
        logits_modifier: LogitsToLogitsFn | None = None,
        stop_decoding_condition: decoding.StopDecodingCondition | None = None,
    ) -> decoding.SampleOutputs:
        """Continues the prefix by sampling, until EOS or `stop_decoding_condition`.

        `logits_modifier` acts on log-probabilities. Prefix tokens that `prefill_states` gives no
        logits for score 0.

        Returns:
            The samples, and each token's score.
        """
        cross = (cross_attention_data, cross_attention_logit_biases)
        modifier = chain() if logits_modifier is None else as_pytree(logits_modifier)
        arguments, logits = self._prefill(
            input_batch, max_sequence_length, num_decodes, *cross, modifier
        )
        if stop_decoding_condition is None:
            checks.ids_below("eos_token_id", self.eos_token_id, logits.shape[-1])
            stop_decoding_condition = decoding.StopOnSubsequence([[self.eos_token_id]])
        following = jnp.roll(arguments["inputs"], -1, axis=1)[..., None]
        scores = gather(arguments["tokens_to_scores"].scores(logits), following)[..., 0]
        if logits.shape[1] == 1:
            is_last = arange(max_sequence_length, 2) == arguments["time_step"][:, None] - 1
            scores = jnp.where(is_last, scores, 0)
        return decoding.sample_decode(
            **arguments,
            stop_decoding_condition=stop_decoding_condition,
            prng_key=self.decoder.prng_key,  # type: ignore[attr-defined]
            input_token_scores=scores,
        )

    def _prefill(
        self,
        input_batch: dict[str, Any],
        length: int,
        num_decodes: int,
        data: Array | None,
        biases: Array | None,
        modifier: LogitsToLogitsFn,
    ) -> tuple[dict[str, Any], Array]:
        """Returns the arguments that both decoding functions take, and the prefill's logits."""
        width = checks.size("num_decodes", num_decodes)
        inputs = self._inputs(input_batch, checks.size("max_sequence_length", length))
        time_step = decoding.infer_initial_time_step(inputs, pad_id=self.pad_token_id)
        keywords: dict[str, Any] = {
            "time_step": time_step,
            "input_batch": {**input_batch, "input_ids": inputs},
            "cross_attention_data": data,
            "cross_attention_logit_biases": biases,
        }
        states, outputs = self.decoder.prefill_states(**keywords)
        if biases is not None and biases.ndim == 3:
            biases = biases[:, None]
        per_row = jax.tree.map(lambda x: repeat(x, width), (data, biases))
        arguments = {
            "inputs": inputs,
            "time_step": time_step,
            "cache": states,
            "tokens_to_scores": _Step(self._extend_step(), *per_row, modifier),  # type: ignore[call-arg]
            "num_decodes": width,
            "pad_id": self.pad_token_id,
            "cache_axes": self._infer_axes(states, keywords)
            if self.cache_axes == "infer"
            else self.cache_axes,
        }
        return arguments, outputs["logits"]

    def _extend_step(self) -> Callable[..., Any]:
        if jax.tree_util.all_leaves([self.decoder]):
            return as_pytree(self.decoder.extend_step)
        return jax.tree_util.Partial(type(self.decoder).extend_step, self.decoder)

    def _inputs(self, input_batch: dict[str, Any], length: int) -> Array:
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
        return jnp.pad(
            prefix, [(0, 0), (0, length - prefix.shape[1])], constant_values=self.pad_token_id
        )

    def _infer_axes(self, states: Any, keywords: dict[str, Any]) -> Any:
        batch = len(keywords["time_step"])
        shapes = [jnp.shape(x) for x in jax.tree.leaves(states) if jnp.ndim(x)]
        if all(shape[0] == batch and batch not in shape[1:] for shape in shapes):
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
