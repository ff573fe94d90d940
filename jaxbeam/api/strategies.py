"""Turns each search's own keywords into its strategy, and so its arguments into a `Call`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbeam import rules
from jaxbeam.api.arguments import Arguments, guide_of, make_call
from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.functions import as_pytree
from jaxbeam.engine.call import Call
from jaxbeam.processors.menu import ends_outputs
from jaxbeam.processors.prefix import Branch
from jaxbeam.search import in_slot, selectors
from jaxbeam.search.beam import Beam, Groups
from jaxbeam.search.strategy import Strategy


def beam_search(given: Arguments) -> Call:
    num_beams = checks.size("num_beams", given["num_beams"])
    rule = _rule(given["rule"]).for_one_beam() if num_beams == 1 else _rule(given["rule"])
    groups, penalty = _groups(given, num_beams)
    group_size = num_beams // groups
    wanted = _num_decodes(given["num_decodes"], rule, group_size, groups)
    _refuse_combinations(given, rule, groups)

    brevity = _brevity(given["brevity_penalty"], rule)
    selector = selectors.Selector() if given["prng_key"] is None else selectors.Sampled()
    guide = guide_of(given)
    if given["required_phrases"] is not None:
        selector = selectors.RequiredPhrases(_phrase_sets(given["required_phrases"]))
    elif guide and guide.quest and given["prng_key"] is None:
        selector = selectors.RequiredText()
    strategy: Strategy = Beam(rule, selector, brevity, group_size, -(-wanted // groups))
    if not rule.has_pool:
        strategy = in_slot.InBeam(num_beams, brevity, wanted)
    elif groups > 1:
        strategy = Groups(strategy, penalty, groups, wanted, sort=True)  # type: ignore[arg-type]
    call = make_call(given, strategy)
    search = call.search
    can_end = (
        search.eos_ids.size or search.stop_sequences.size or any(map(ends_outputs, search.trackers))
    )
    if rule.keeps_live_apart and not (can_end or (guide and guide.stops)):
        raise ValueError("This rule finishes hypotheses only by EOS: give an eos_id.")
    return call


def greedy(given: Arguments) -> Call:
    return make_call(given, in_slot.Greedy(1))


def sample(given: Arguments) -> Call:
    if given["prng_key"] is None:
        raise TypeError("sample needs a prng_key, such as jax.random.key(0).")
    kind = in_slot.Sample if given["replace"] else in_slot.Stochastic
    return make_call(given, kind(checks.size("num_decodes", given["num_decodes"])))


def alternatives(given: Arguments) -> Call:
    groups, group_size = (checks.size(name, given[name]) for name in ("num_decodes", "num_beams"))
    floor = checks.floats("min_prob", given["min_prob"], "in [0, 1]", lambda x: (x >= 0) & (x <= 1))
    if np.any(checks.known(given["prefix_bias"]) != 0):
        raise ValueError(
            "alternatives cannot be combined with prefix_bias: they need a fixed position."
        )
    strategy: Strategy = in_slot.Greedy(groups)
    if group_size > 1 or given["rule"] is not None or given["brevity_penalty"] is not None:
        rule, penalty = _rule(given["rule"]), given["brevity_penalty"]
        if rule.keeps_live_apart or not rule.has_pool:
            raise ValueError("alternatives take rules.transformers(), ctranslate2() or flax().")
        brevity = _brevity(penalty, rule)
        each = Beam(rule, selectors.Selector(), brevity, group_size, 1)
        strategy = Groups(each, np.float32(0), groups, groups, sort=False)  # type: ignore[arg-type]
    delay: Any = guide.delay if (guide := guide_of(given)) else np.int32(0)
    return make_call(given, strategy, last=Branch(floor, delay, groups))


def decode(given: Arguments) -> Call:
    if not isinstance(strategy := given["strategy"], Strategy):
        raise TypeError(f"strategy must be an instance of a jaxbeam.Strategy, got {strategy!r}.")
    checks.size(f"{type(strategy).__name__}.num_beams", getattr(strategy, "num_beams", None))
    return make_call(given, strategy)


def _rule(rule: Any) -> rules.Rule:
    if rule is not None and not isinstance(rule, rules.Rule):
        raise TypeError(
            f"rule must come from jaxbeam.rules, as in rules.ctranslate2(); got {rule!r}."
        )
    return rules.transformers() if rule is None else rule


def _groups(given: Arguments, num_beams: int) -> tuple[int, Any]:
    groups = checks.size("num_groups", given["num_groups"])
    penalty = checks.not_negative("diversity_penalty", given["diversity_penalty"])
    if num_beams % groups:
        raise ValueError(f"num_beams ({num_beams}) must be a multiple of num_groups ({groups}).")
    if (host := checks.known(penalty)) is not None and (groups > 1) != host.any():
        raise ValueError(
            "Diverse search needs both num_groups above 1 and diversity_penalty above 0."
        )
    return groups, penalty


def _num_decodes(num_decodes: int | None, rule: rules.Rule, group_size: int, groups: int) -> int:
    most = rule.most_results(group_size)
    if most == 0:
        raise ValueError("patience is so low that no hypothesis may finish. Raise it.")
    if num_decodes is None:
        return groups * min(group_size, most or group_size)
    wanted = checks.size("num_decodes", num_decodes)
    if most is not None and wanted > groups * most:
        raise ValueError(
            f"num_decodes is {wanted}, but this rule gives at most {groups * most} results. Raise "
            "num_beams or, under rules.ctranslate2, patience."
        )
    return wanted


def _refuse_combinations(given: Arguments, rule: rules.Rule, groups: int) -> None:
    no_pool = "a rule without a pool, such as rules.in_beam()"
    live_apart = "a rule that keeps live beams apart, such as rules.axlearn()"
    asked = {
        no_pool: not rule.has_pool,
        live_apart: rule.keeps_live_apart,
        "num_groups": groups > 1,
        "prng_key": given["prng_key"] is not None,
        "required_phrases": given["required_phrases"] is not None,
    }
    for first, *others in [
        ("required_phrases", no_pool, live_apart, "num_groups", "prng_key"),
        ("num_groups", no_pool, live_apart),
        ("prng_key", no_pool),
    ]:
        for other in others:
            if asked[first] and asked[other]:
                raise ValueError(
                    f"{first} cannot be combined with {other}: each says which candidates count."
                )


def _brevity(penalty: Any, rule: rules.Rule) -> BrevityPenaltyFn:
    return as_pytree(penalty) if callable(penalty) else rule.brevity(penalty)


def _phrase_sets(sets: Sequence[Sequence[Sequence[int]]]) -> Any:
    tables = [
        checks.phrase_table("Each example's required_phrases", s) if len(s) else np.empty((0, 1))
        for s in sets
    ]
    most = np.max([(1, 1), *(table.shape for table in tables)], axis=0)
    padded = np.full((len(tables), *most), NO_TOKEN, np.int32)
    for row, table in zip(padded, tables, strict=True):
        row[: len(table), : table.shape[1]] = table
    return checks.rounded(padded, (4, 8))
