"""The entry points: `beam_search`, `greedy`, `sample`, `alternatives` and `score`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec

import numpy as np
from jax import Array

from jaxbeam import rules
from jaxbeam.api.compilation import compiled, with_automatic_axes
from jaxbeam.api.options import as_eos_ids, checked_model, make_plan
from jaxbeam.api.plan import Plan
from jaxbeam.api.prompts import as_prompt, as_request, fit_attention
from jaxbeam.api.streaming import Update
from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.core.brevity import BrevityPenaltyFn, brevity_penalty_fn
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.model import Model, Prompt
from jaxbeam.core.result import Result
from jaxbeam.processors.prefix import Branch
from jaxbeam.search import in_slot, selectors, teacher_forcing
from jaxbeam.search.beam import Beam, Groups
from jaxbeam.search.state import Request
from jaxbeam.search.strategy import Strategy

Params = ParamSpec("Params")


class EntryPoint(Generic[Params]):
    """A search. Calling it returns a `Result`; `.stream`, with the same arguments, an iterator."""

    def __init__(self, plan: Callable[Params, Plan]) -> None:
        functools.update_wrapper(self, plan)
        self.plan = plan

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result:
        return self.plan(*args, **kwargs).run()

    def stream(self, *args: Params.args, **kwargs: Params.kwargs) -> Iterator[Update]:
        """Yields tokens as they become certain. Leaving the iterator stops the work."""
        return self.plan(*args, **kwargs).stream()


@EntryPoint
def beam_search(
    model: Model,
    prompt: Any,
    *,
    max_new_tokens: Any,
    num_beams: int = 4,
    num_decodes: int | None = None,
    brevity_penalty: float | BrevityPenaltyFn = 1.0,
    coverage_penalty: float = 0.0,
    rule: rules.Rule | None = None,
    prng_key: Array | None = None,
    num_groups: int = 1,
    diversity_penalty: float = 0.0,
    required_phrases: Sequence[Sequence[Sequence[int]]] | None = None,
    **options: Any,
) -> Plan:
    """Finds the likeliest outputs, and returns a `Result`.

    Args:
        model: From `models.load`, `from_linen`, `from_nnx`, `from_closure` or `from_function`.
        prompt: Lists of ids, or an array [B, P]. For an encoder-decoder model, the source.
        max_new_tokens: Generated tokens at most. See `Options` for it and the other keywords.
        num_beams: How many hypotheses go on at each step.
        num_decodes: How many results to return; by default, `num_beams`.
        brevity_penalty: A number α ranks by total / length^α. Or any `BrevityPenaltyFn`.
        coverage_penalty: β adds β × Σ log min(attention, 1) over the source to each score.
        rule: From `jaxbeam.rules`; by default `transformers()`.
        prng_key: With a key, candidates are drawn in proportion to exp(total), not maximised.
        num_groups: Splits the beams into groups that avoid each other's tokens.
        diversity_penalty: What a token loses for each beam of an earlier group that took it.
        required_phrases: For each example, token sequences that every result must contain.
    """
    rule = rules.transformers() if rule is None else rule
    if not isinstance(rule, rules.Rule):
        raise TypeError(
            f"rule must come from jaxbeam.rules, as in rules.ctranslate2(); got {rule!r}."
        )
    groups, penalty = (
        checks.size("num_groups", num_groups),
        checks.not_negative("diversity_penalty", diversity_penalty),
    )
    size, rest = divmod(checks.size("num_beams", num_beams), groups)
    if rest:
        raise ValueError(f"num_beams ({num_beams}) must be a multiple of num_groups ({groups}).")
    if (groups > 1) == (checks.known(penalty) == 0) and checks.known(penalty) is not None:
        raise ValueError(
            "Diverse search needs both num_groups above 1 and diversity_penalty above 0."
        )
    wanted = _num_decodes(num_decodes, rule, size, groups)
    _refuse_combinations(rule, groups, prng_key, required_phrases)

    brevity = _as_brevity(brevity_penalty)
    selector = selectors.Selector() if prng_key is None else selectors.Sampled()
    if required_phrases is not None:
        selector = selectors.RequiredPhrases(_phrase_sets(required_phrases))
    strategy: Strategy = Beam(rule, selector, brevity, size, wanted)
    if isinstance(rule, rules.InBeamRule):
        strategy = in_slot.InBeam(size, brevity, wanted)
    elif groups > 1:
        each = Beam(rule, selector, brevity, size, -(-wanted // groups))
        strategy = Groups(each, penalty, groups, wanted, sort=True)

    plan = make_plan(
        model,
        prompt,
        {"max_new_tokens": max_new_tokens, **options},
        strategy,
        acts_on_logits=rule.acts_on_logits,
        prng_key=prng_key,
        coverage_penalty=_as_coverage(coverage_penalty),
    )
    if rule.keeps_live_apart and not plan.search.eos_ids.size + plan.search.stop_sequences.size:
        raise ValueError("rules.axlearn() finishes hypotheses only by EOS: give an eos_id.")
    return plan


@EntryPoint
def greedy(model: Model, prompt: Any, *, max_new_tokens: Any, **options: Any) -> Plan:
    """Takes the likeliest token at each step, and returns a `Result` scored by its total."""
    return make_plan(
        model, prompt, {"max_new_tokens": max_new_tokens, **options}, in_slot.Greedy(1)
    )


@EntryPoint
def sample(
    model: Model,
    prompt: Any,
    *,
    prng_key: Array,
    max_new_tokens: Any,
    num_decodes: int = 1,
    replace: bool = True,
    **options: Any,
) -> Plan:
    """Draws `num_decodes` outputs per prompt, and returns a `Result` ordered by their totals.

    An example's draws depend on the key and its prompt, not on its place in the batch. Equal
    prompts get different draws. `prng_key` may also be one key per example.

    With `replace=False`, the outputs are distinct: an exact sample without replacement, by
    stochastic beam search. They come in the order drawn, and `scores` are the perturbed totals.
    """
    if prng_key is None:
        raise TypeError("sample needs a prng_key, such as jax.random.key(0).")
    strategy = (in_slot.Sample if replace else in_slot.Stochastic)(
        checks.size("num_decodes", num_decodes)
    )
    keywords = {"max_new_tokens": max_new_tokens, **options}
    return make_plan(model, prompt, keywords, strategy, prng_key=prng_key)


@EntryPoint
def alternatives(
    model: Model,
    prompt: Any,
    *,
    max_new_tokens: Any,
    num_decodes: int = 5,
    min_prob: float = 0.0,
    num_beams: int = 1,
    brevity_penalty: float | BrevityPenaltyFn | None = None,
    rule: rules.Rule | None = None,
    **options: Any,
) -> Plan:
    """Completes each of the likeliest tokens after `forced_prefix`, and returns a `Result`.

    Takes the `num_decodes` likeliest tokens other than EOS, drops those under `min_prob`, and
    completes each greedily or with `num_beams` beams. Results are in the order of that token.
    """
    groups, size = checks.size("num_decodes", num_decodes), checks.size("num_beams", num_beams)
    floor = checks.floats("min_prob", min_prob, "in [0, 1]", lambda x: (x >= 0) & (x <= 1))
    if checks.known(options.get("prefix_bias", 0)) != 0:
        raise ValueError(
            "alternatives cannot be combined with prefix_bias: they need a fixed position."
        )
    strategy: Strategy = in_slot.Greedy(groups)
    acts_on_logits = True
    if size > 1 or rule is not None or brevity_penalty is not None:
        rule = rules.transformers() if rule is None else rule
        if isinstance(rule, rules.InBeamRule) or rule.keeps_live_apart:
            raise ValueError("alternatives take rules.transformers() or rules.ctranslate2().")
        brevity = _as_brevity(1.0 if brevity_penalty is None else brevity_penalty)
        each = Beam(rule, selectors.Selector(), brevity, size, 1)
        strategy = Groups(each, np.float32(0), groups, groups, sort=False)  # type: ignore[arg-type]
        acts_on_logits = rule.acts_on_logits
    keywords = {"max_new_tokens": max_new_tokens, **options}
    branch = (Branch(floor, groups),)
    return make_plan(
        model, prompt, keywords, strategy, acts_on_logits=acts_on_logits, last_processors=branch
    )


def score(
    model: Model,
    prompt: Any,
    continuation: Any,
    *,
    prompt_mask: Any = None,
    continuation_mask: Any = None,
    eos_id: Any = None,
    pad_id: int | None = None,
) -> Result:
    """Returns the log-probabilities of given continuations, as a `Result` with N = 1.

    `scores` are the totals. Add the EOS to a continuation to score it too. A model that takes
    several tokens per call reads the continuation in one pass.
    """
    traits = checked_model(model).traits
    target = as_prompt("continuation", continuation, continuation_mask)
    batch, size = target.tokens.shape
    if not size or batch != len(prompt):
        raise ValueError(
            f"continuation needs a sequence for each of {len(prompt)} prompts, not all empty; "
            f"got {batch}."
        )
    lengths = checks.known(target.lengths)
    request = as_request(traits, prompt, prompt_mask, size if lengths is None else lengths)
    eos_ids = as_eos_ids(traits.eos_id if eos_id is None else eos_id)
    padding = np.int32(traits.pad_id if pad_id is None else pad_id)
    result, vocabulary = _score(model, request, target, eos_ids, padding)
    checks.ids_below("continuation", target.tokens, vocabulary.shape[-1])
    return fit_attention(result, traits, prompt)


@compiled
def _score(model: Model, request: Request, target: Prompt, *ids: Array) -> tuple[Result, Array]:
    batch_like = request.given.tokens
    return with_automatic_axes(
        teacher_forcing.force, model, request, target, *ids, batch_like=batch_like
    )


def _num_decodes(num_decodes: int | None, rule: rules.Rule, size: int, groups: int) -> int:
    most = rule.most_results(size)
    if most == 0:
        raise ValueError("patience is so low that no hypothesis may finish. Raise it.")
    if num_decodes is None:
        return groups * min(size, most or size)
    wanted = checks.size("num_decodes", num_decodes)
    if most is not None and wanted > groups * most:
        raise ValueError(
            f"num_decodes is {wanted}, but this rule gives at most {groups * most} results. Raise "
            "num_beams or, under rules.ctranslate2, patience."
        )
    return wanted


def _refuse_combinations(rule: rules.Rule, groups: int, prng_key: Any, phrases: Any) -> None:
    asked = {
        "rules.in_beam()": isinstance(rule, rules.InBeamRule),
        "rules.axlearn()": rule.keeps_live_apart,
        "num_groups": groups > 1,
        "prng_key": prng_key is not None,
        "required_phrases": phrases is not None,
    }
    for first, *others in [
        ("required_phrases", "rules.in_beam()", "rules.axlearn()", "num_groups", "prng_key"),
        ("num_groups", "rules.in_beam()", "rules.axlearn()"),
        ("prng_key", "rules.in_beam()"),
    ]:
        for other in others:
            if asked[first] and asked[other]:
                raise ValueError(
                    f"{first} cannot be combined with {other}: each says which candidates count."
                )


def _as_brevity(penalty: Any) -> BrevityPenaltyFn:
    return (
        as_pytree(penalty) if callable(penalty) else brevity_penalty_fn(alpha=penalty, bp_type="hf")
    )


def _as_coverage(penalty: Any) -> Any:
    weight = checks.not_negative("coverage_penalty", penalty)
    return None if checks.known(weight) == 0 else weight


def _phrase_sets(sets: Sequence[Sequence[Sequence[int]]]) -> Any:
    tables = [
        checks.phrase_table("Each example's required_phrases", s) if len(s) else np.empty((0, 1))
        for s in sets
    ]
    most = np.max([(1, 1), *(table.shape for table in tables)], axis=0)
    padded = np.full((len(tables), *most), NO_TOKEN, np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table), : table.shape[1]] = table
    return padded
