"""A weighted combination of models, which is itself a model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks, topk
from jaxbeam.core.model import Model, Output, Tokens, Traits, checked_model, real_logits
from jaxbeam.core.pytree import static

# Limits and abilities: an ensemble has the least of its members'.
_LEAST_OF_ALL = (
    "vocab_size",
    "max_length",
    "tokens_per_call",
    "predicts",
    "regroupable",
    "start_id",
    "source_vocab_size",
    "masks_source",
    "pads_source",
    "bake_weights",
)


class _Ensemble(Model):
    members: tuple[Model, ...]
    weights: Array  # [members]
    average_probabilities: bool = static()
    traits: Traits = static()

    def init_cache(self, batch: int, length: int, source: Any) -> tuple[Any, ...]:
        return tuple(
            member.init_cache(batch, length, source if member.traits.takes_source else None)
            for member in self.members
        )

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        pairs = zip(self.members, cache, strict=True)
        outputs, caches = zip(*(member.extend(tokens, own) for member, own in pairs), strict=True)
        return self._mix(outputs), caches

    def prefill(self, prompt: Tokens, cache: Any) -> tuple[Output | None, Any] | None:
        pairs = zip(self.members, jax.tree.map(lambda x: x, cache), strict=True)
        filled: Any = [member.prefill(prompt, own) for member, own in pairs]
        if not all(filled):
            return None
        outputs, caches = zip(*filled, strict=True)
        return self._mix(outputs) if self.traits.predicts else None, caches

    def cache_axes(self, cache: Any) -> Any:
        return tuple(
            member.cache_axes(own) for member, own in zip(self.members, cache, strict=True)
        )

    def with_shortlist(self, ids: Array) -> Model:
        if self.average_probabilities:  # Each member's share of a token depends on all its logits.
            return self
        members = tuple(member.with_shortlist(ids) for member in self.members)
        traits = dataclasses.replace(self.traits, bake_weights=False)
        return self.replace(members=members, traits=traits)

    def with_pages(self, num_beams: int) -> Model:
        members = tuple(member.with_pages(num_beams) for member in self.members)
        if not all(member.traits.paged for member in members):
            return self
        return self.replace(members=members, traits=dataclasses.replace(self.traits, paged=True))

    def with_constants(self, constant: Callable[..., Array], rows: int) -> Model:
        return self.replace(members=tuple(x.with_constants(constant, rows) for x in self.members))

    def _mix(self, outputs: Sequence[Output]) -> Output:
        logits = list(map(real_logits, self.members, outputs))
        if len(sizes := [x.shape[-1] for x in logits]) != sizes.count(sizes[0]):
            raise ValueError(
                f"An ensemble's models must share a vocabulary, but their sizes are {sizes}."
            )
        log_probs = topk.log_softmax(jnp.stack(logits))
        weights = self.weights[:, None, None, None]
        if self.average_probabilities:
            mixed = jax.nn.logsumexp(
                jnp.where(weights == 0, -jnp.inf, jnp.log(weights) + log_probs), axis=0
            )
        else:
            # A ban stays a ban under a negative weight too.
            weighted = jnp.where(log_probs == -jnp.inf, -jnp.inf, weights * log_probs)
            mixed = jnp.where(weights == 0, 0, weighted).sum(0)
        return Output(
            mixed, {name: x for output in outputs[::-1] for name, x in output.extras.items()}
        )


def ensemble(
    models: Sequence[Model],
    weights: ArrayLike | Sequence[float] | None = None,
    *,
    average_probabilities: bool = False,
) -> Model:
    """Combines models that share a vocabulary, each with its own cache.

    The logits are Σ weight × log p, which is shallow fusion. With `average_probabilities` they are
    log Σ weight × p. Weights default to 1 / len(models), and a weight of 0 leaves a model out.
    Beside an encoder-decoder model, a language model reads the output alone, from the start token.
    EOS, padding and extras come from the first model that has them.

    Returns:
        A model like any other.
    """
    members = tuple(map(checked_model, models))
    given = np.ones(len(members)) / max(1, len(members)) if weights is None else weights
    checked = (checks.not_negative if average_probabilities else checks.floats)("weights", given)
    host = checks.known(checked)
    if checked.shape != (len(members),) or (host is not None and not host.any()):
        raise ValueError(
            f"weights needs a number for each of the {len(members)} models, not all 0."
        )
    every = [member.traits for member in members]

    def stated(name: str) -> list[Any]:
        return [value for traits in every if (value := getattr(traits, name)) not in (None, ())]

    if len(set(stated("start_id"))) > 1:
        raise ValueError(
            f"An ensemble's models must share a start token, got {stated('start_id')}."
        )
    least: Any = {name: min(stated(name), default=None) for name in _LEAST_OF_ALL}
    if len(set(stated("tokens_per_call"))) > 1:
        least["tokens_per_call"] = 1
    traits = Traits(
        eos_id=next(iter(stated("eos_id")), ()),
        pad_id=every[0].pad_id,
        takes_source=any(stated("takes_source")),
        pads_left=any(stated("pads_left")),
        **least,
    )
    return _Ensemble(members, checked, average_probabilities, traits)
