"""A weighted combination of models, which is itself a model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.api.options import checked_model
from jaxbeam.core import checks, topk
from jaxbeam.core.model import Model, Output, Prompt, Traits, real_logits
from jaxbeam.core.pytree import static


class _Ensemble(Model):
    members: tuple[Model, ...]
    weights: Array  # [members]
    average_probabilities: bool = static()
    traits: Traits = static()

    def prefill(
        self, prompt: Prompt, source: Prompt | None, max_length: int
    ) -> tuple[Output | None, Any]:
        outputs, caches = zip(
            *(
                member.prefill(
                    prompt, None if member.traits.start_id is None else source, max_length
                )
                for member in self.members
            ),
            strict=True,
        )
        return self._mix(outputs) if all(outputs) else None, caches

    def step(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        pairs = zip(self.members, cache, strict=True)
        outputs, caches = zip(*(member.step(tokens, own) for member, own in pairs), strict=True)
        return self._mix(outputs), caches

    def cache_axes(self, cache: Any, batch: int) -> Any:
        return tuple(
            member.cache_axes(own, batch) for member, own in zip(self.members, cache, strict=True)
        )

    def with_shortlist(self, ids: Array) -> Model:
        members = tuple(member.with_shortlist(ids) for member in self.members)
        traits = dataclasses.replace(self.traits, bake_weights=False)
        return self.replace(members=members, traits=traits)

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
    traits = Traits(
        eos_id=next(iter(stated("eos_id")), ()),
        pad_id=every[0].pad_id,
        start_id=min(stated("start_id"), default=None),
        vocab_size=min(stated("vocab_size"), default=None),
        input_vocab_size=min(stated("input_vocab_size"), default=None),
        max_length=min(stated("max_length"), default=None),
        prefill=min(stated("prefill")),
        masks_source=all(stated("masks_source")),
        parallel_steps=all(stated("parallel_steps")),
        rebatchable=all(stated("rebatchable")),
        bake_weights=all(stated("bake_weights")),
    )
    return _Ensemble(members, checked, average_probabilities, traits)
